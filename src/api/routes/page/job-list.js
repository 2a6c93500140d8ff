// All jobs, the newest first, and the search for one. An array is one row.

/** @import {Job} from "./types.js" */
import { button, chosen, dialogLink, switches } from "./address.js";
import { failureCount, jobs } from "./agent.js";
import { fill, make, row, separated, table } from "./dom.js";
import { ago, headingOf, runTimeOf, timingOf, wants } from "./jobs.js";
import { markOf, progressOf } from "./marks.js";
import { list } from "./words.js";

export const KINDS = { Running: "running", Waiting: "waiting", Failed: "failed" };

export function drawJobList() {
  const { search, show, before } = chosen();
  fill(
    "job-kinds",
    switches({ All: "", ...KINDS }, show, (show) => ({ show, before: "" })),
  );
  if (!jobs.value) return;
  const { jobs: found, next, failures } = jobs.value;
  const rows = found.map((job) =>
    row(job.id, String(job.number), headingOf(job), stateOf(job, failures.get(job.id)), askedFor(job), whenOf(job)),
  );
  const nothing = search || show || before ? "No job fits." : "No job has run here lately.";
  fill("jobs", [
    rows.length > 0 ? table(["Number", "Job", "State", "Asked for", "When"], rows) : make("p.muted", nothing),
    (before || next !== null) &&
      make(
        "div.pages",
        button("Newest", before !== "" && { before: "" }),
        button("Older", next !== null && { before: String(next) }),
      ),
  ]);
}

/** @param {Job} job */
export const askedFor = (job) => (job.array ? `${job.array.size} × ${wants(job)}` : wants(job));

/**
 * @param {Job} job
 * @param {Job[]} failedMembers
 */
export function stateOf(job, failedMembers = []) {
  if (job.array) {
    const failed = failedMembers.filter(({ outcome }) => outcome !== "cancelled");
    const links = failed.map(({ id, member_of }) => dialogLink({ job: id }, `member ${member_of?.index}`));
    const more = failureCount(job.array) - links.length;
    if (more > 0) links.push(dialogLink({ job: job.id }, links.length > 0 ? `and ${more} more` : "list them"));
    return [progressOf(job.array), links.length > 0 && make("p.failures", "Failures: ", ...separated(links))];
  }
  const [signal, count] = [job.attempts.at(-1)?.signal, job.attempts.length];
  const cause = job.outcome === "failed" && (signal ?? (job.exit_code !== null && `exit code ${job.exit_code}`));
  return [markOf(job), " ", make("span.muted", list([cause, count > 1 && `attempt ${count}`]))];
}

/** @param {Job} job */
export function whenOf({ attempts, state, created_at, started_at, ended_at }) {
  const last = attempts.at(-1);
  if (ended_at) return list([`ended ${ago(ended_at)}`, last?.granted_at && `ran ${runTimeOf(last)}`]);
  if (last && state !== "queued") return timingOf(last);
  return started_at && !last ? `started ${ago(started_at)}` : `submitted ${ago(created_at)}`;
}
