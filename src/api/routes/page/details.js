// The dialog with all about one job, or about one GPU.

/** @import {Gpu, Job, State} from "./agent.js" */
/** @import {Child} from "./dom.js" */
import { choices } from "./agent.js";
import { fill, make, part, set } from "./dom.js";
import { notesOf, processOf, stateOf } from "./gpus.js";
import { badgeOf, endingOf, labelsOf, timingOf, wants } from "./jobs.js";
import { startOf } from "./queue.js";
import { historyOf } from "./timeline.js";
import { duration, energy, gpuTime, sentence, size, time } from "./words.js";

/** @param {State} state */
export function drawDetails(state) {
  const dialog = /** @type {HTMLDialogElement} */ (part("details"));
  const gpu = state.gpus.find(({ id }) => id === choices.gpu);
  if (choices.job) {
    const known = [state.job, state.running.get(choices.job), ...state.queue.first, ...state.ended.toReversed()];
    const job = known.find((one) => one?.id === choices.job);
    fill("details-title", [`Job ${choices.job}`]);
    fill("facts", [job ? jobFacts(job) : make("p.muted", "The agent no longer has this job.")]);
  } else if (gpu) {
    fill("details-title", [`GPU ${gpu.index}`]);
    fill("facts", [gpuFacts(gpu), make("h3", "Its jobs, the newest first"), historyOf(state, gpu)]);
  } else {
    return dialog.close();
  }
  if (!dialog.open) dialog.showModal();
}

/**
 * Those without a value are left out.
 * @param {Record<string, Child>} facts
 */
function factList(facts) {
  const known = Object.entries(facts).filter(([, value]) => value);
  const entries = known.map(([name, value]) =>
    set(make("div", make("dt.muted", name), make("dd", value)), { "data-key": name }),
  );
  return make("dl.facts", ...entries);
}

/** @param {Job} job */
function summaryOf(job) {
  if (job.state === "queued") {
    return `Queued at position ${job.queue_position}. ${sentence(job.waiting?.detail ?? "")} ${startOf(job)}`;
  }
  if (job.state === "released") return endingOf(job);
  const idle = job.idle_seconds ? ` Its GPUs have been idle for ${duration(job.idle_seconds * 1000)}.` : "";
  return `Running ${timingOf(job)}.${idle} ${job.release_detail ?? ""}`;
}

/** @param {Job} job */
function jobFacts(job) {
  const { request, stats } = job;
  const { idle_gpu_seconds: idle, mean_utilization_percent: percent, peak_gpu_memory_mib: peak } = stats;
  return factList({
    State: summaryOf(job),
    Name: request.name,
    Owner: badgeOf(job.owner),
    Command: job.command && make("code", job.command.join(" ")),
    "Asked for": wants(request),
    GPUs: job.gpus.map((gpu) => gpu.index).join(", "),
    Labels: labelsOf(job),
    Priority: job.priority !== 0 && String(job.priority),
    "Time limit": job.time_limit_seconds !== null && duration(job.time_limit_seconds * 1000),
    Lease: !!request.lease_seconds && `It ends unless it is renewed every ${duration(request.lease_seconds * 1000)}.`,
    Submitted: time(job.created_at),
    Started: job.granted_at && time(job.granted_at),
    Ended: job.released_at && time(job.released_at),
    "Exit code": job.exit_code !== null && String(job.exit_code),
    "GPU time": job.gpus.length > 0 && gpuTime(stats.gpu_seconds),
    "Of that, idle": idle !== null && gpuTime(idle),
    Utilisation: percent !== null && `${Math.round(percent)}% on average`,
    "GPU memory": peak !== null && `at most ${size(peak)}`,
    Energy: stats.energy_joules !== null && energy(stats.energy_joules),
  });
}

/** @param {Gpu} gpu */
function gpuFacts(gpu) {
  /** @type {(texts: string[]) => Child} */
  const lines = (texts) => texts.length > 0 && make("ul", ...texts.map((text) => make("li", text)));
  return factList({
    State: stateOf(gpu)[1],
    Notes: lines(notesOf(gpu)),
    Model: gpu.model,
    Memory: gpu.memory_mib !== null && size(gpu.memory_mib),
    Id: gpu.id,
    "PCI address": gpu.pci_address,
    Processes: lines(gpu.processes.map(processOf)),
  });
}
