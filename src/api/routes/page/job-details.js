// All about one job: its state, its figures, its attempts or its members, and what to type next.

/** @import {Allocation, Job, Members} from "./types.js" */
import { button, chosen, switches } from "./address.js";
import { failureCount, members, membersShown, now, job as opened } from "./agent.js";
import { factList, make, row, separated, set, table } from "./dom.js";
import { askedFor, KINDS, stateOf, whenOf } from "./job-list.js";
import { ago, deadlineOf, jobLink, labelsOf, runTimeOf } from "./jobs.js";
import { markOf, progressOf } from "./marks.js";
import { badgeOf } from "./owners.js";
import { attemptSummaryOf, reasonOf, startOf, summaryOf } from "./summary.js";
import { commandLine, counted, duration, energy, gpuTime, list, size, time } from "./words.js";

export function jobDetails() {
  const job = opened.value;
  if (job === undefined) return [];
  if (job === null) return [make("p.muted", "The agent has no such job. It forgets one some time after its end.")];
  const last = job.attempts.at(-1);
  return [
    make("div.state", ...stateLines(job)),
    advice(job),
    ...(job.array ? memberList() : []),
    ...(job.attempts.length > 1 ? attemptList(job.attempts) : []),
    factList({ ...requestFacts(job), ...timeFacts(job), ...(last && figures(last)) }),
  ];
}

/** @param {Job} job */
function stateLines(job) {
  if (job.array) return [progressOf(job.array), make("p", job.waiting && `Its next member waits. ${reasonOf(job)}`)];
  const last = job.attempts.at(-1);
  return [
    make("p", markOf(last?.state === "active" ? last : job)),
    make("p.why", summaryOf(job)),
    // The next attempt of a member has no record until its turn comes.
    make("p", last?.state === "released" && reasonOf(job)),
    make("p.start.muted", startOf(job)),
  ];
}

/**
 * The commands that its owner may want next.
 * @param {Job} job
 */
function advice({ id, submitted, array, member_of, outcome, attempts }) {
  const hasFailed = array ? failureCount(array) > 0 : outcome !== null && outcome !== "succeeded";
  const canRerun = submitted && hasFailed && outcome !== "cancelled";
  /** @param {string} words */
  const command = (words) => make("code", `gpufence ${words}`);
  const commands = factList({
    "Rerun it": canRerun && !array && command(`requeue ${id}`),
    "Rerun the failed": canRerun && (array || member_of) && command(`requeue ${member_of?.id ?? id} --failed`),
    "Its output": submitted && attempts.some(({ granted_at }) => granted_at) && command(`logs ${id}`),
  });
  return commands.childElementCount > 0 && make("div.advice", commands);
}

function memberList() {
  const [page, { from }] = [members.value, chosen()];
  const kinds = switches({ All: "all", ...KINDS }, membersShown(), (members) => ({ members, from: "" }));
  const rows = page?.jobs.map((one) => row(one.id, jobLink(one.id), stateOf(one), whenOf(one))) ?? [];
  const next = page?.next ?? null;
  return [
    make("div.heading", make("h3", "Members"), set(make("div.switches", ...kinds), { role: "group" })),
    rows.length > 0 ? table(["Member", "State", "When"], rows) : page && make("p.muted", "No member fits."),
    (from || next !== null) &&
      make(
        "div.pages",
        button("First", from !== "" && { from: "" }),
        button("Next", next !== null && { from: String(next) }),
      ),
  ];
}

/** @param {Allocation[]} attempts */
function attemptList(attempts) {
  const rows = attempts.map((attempt) =>
    row(
      attempt.id,
      [make("div", markOf(attempt)), make("span.id.muted", attempt.id)],
      attempt.granted_at && `${runTimeOf(attempt)} from ${time(attempt.granted_at)}`,
      make("p.why", attemptSummaryOf(attempt)),
    ),
  );
  return [make("div.heading", make("h3", "Attempts")), table(["Attempt", "Ran", "Result"], rows)];
}

/** @param {Members} members */
const indexesOf = ({ indexes, max_running }) => list([indexes, max_running && `${max_running} at a time`]);

/** @param {Job} job */
function requestFacts(job) {
  const { request, terms, member_of: place } = job;
  /** @type {(count: number | undefined, when: string) => string | false} */
  const atMost = (count, when) => !!count && `${when}, ${counted(count, "time")} at most`;
  /** @type {(ids?: string[]) => import("./dom.js").Child[]} */
  const linked = (ids = []) => separated(ids.map(jobLink));
  return {
    Name: request.name,
    Number: String(job.number),
    "Member of": place && [jobLink(place.id), `, with index ${place.index}`],
    Indexes: job.array && indexesOf(job.array),
    Owner: badgeOf(job.owner),
    Command: job.command && make("code", commandLine(job.command)),
    "Asked for": askedFor(job),
    Labels: labelsOf(job),
    Priority: job.priority !== 0 && String(job.priority),
    "Time limit": job.time_limit_seconds !== null && duration(job.time_limit_seconds * 1000),
    Lease: !!request.lease_seconds && `It ends unless it is renewed every ${duration(request.lease_seconds * 1000)}.`,
    After: linked(request.after),
    "After any": linked(terms.after_any),
    "If failed": linked(terms.after_failed),
    "After each": linked(terms.after_each),
    "Runs again": list([
      atMost(terms.continuations, "after its time limit"),
      atMost(terms.retries, "after a failure"),
      request.requeue && "when preempted or interrupted",
    ]),
  };
}

/** @param {Job} job */
function timeFacts(job) {
  const last = job.attempts.at(-1);
  const end = last && last.state !== "released" && deadlineOf(last);
  /** @param {string | null | undefined} moment */
  const past = (moment) => moment && `${time(moment)} (${ago(moment)})`;
  const code = last ? last.exit_code : job.exit_code;
  return {
    Submitted: past(job.created_at),
    Started: past(last ? last.granted_at : job.started_at),
    "Ends by":
      end && `${time(end.at)} (in ${duration(end.at - now())})${end.isDrain ? ", since its GPU is being drained" : ""}`,
    Ended: past(job.ended_at),
    "Exit code": code !== null && String(code),
    Signal: last?.signal,
  };
}

/** @param {Allocation} attempt */
function figures({ gpus, stats }) {
  const { idle_gpu_seconds: idle, mean_utilization_percent: percent, peak_gpu_memory_mib: peak } = stats;
  const { user_cpu_seconds: user, system_cpu_seconds: system } = stats;
  return {
    GPUs: gpus.map((gpu) => gpu.index).join(", "),
    "GPU time": gpus.length > 0 && gpuTime(stats.gpu_seconds),
    "Of that, idle": idle !== null && gpuTime(idle),
    Utilisation: percent !== null && `${Math.round(percent)}% on average`,
    "GPU memory": peak !== null && `at most ${size(peak)}`,
    "Main memory": stats.peak_memory_mib !== null && `at most ${size(stats.peak_memory_mib)}`,
    "CPU time": user !== null && system !== null && duration((user + system) * 1000),
    Energy: stats.energy_joules !== null && energy(stats.energy_joules),
  };
}
