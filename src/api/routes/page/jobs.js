// A job, wherever it is shown: its heading, what it has asked for, and its time.

/** @import {Allocation, Work} from "./types.js" */
import { dialogLink } from "./address.js";
import { now } from "./agent.js";
import { folded, make } from "./dom.js";
import { badgeOf } from "./owners.js";
import { counted, duration, list, size } from "./words.js";

/** @param {string} id */
export const jobLink = (id) => dialogLink({ job: id }, make("span.id", id));

/** @param {Work} job */
export const labelsOf = ({ request }) =>
  Object.entries(request.labels ?? {})
    .map((pair) => pair.join("="))
    .join(" ");

/**
 * Its owner, and its name and id as the way to its details.
 * @param {Work} job
 */
export function headingOf(job, id = job.id) {
  const [{ name }, labels] = [job.request, labelsOf(job)];
  const details = dialogLink({ job: id }, name && make("span.name", name), name && " ", make("span.id", id));
  return [make("div.job", badgeOf(job.owner), " ", details), labels && folded("labels.muted", labels)];
}

/**
 * Its CPUs and its main memory. An array has them only in its request.
 * @param {Work} job
 */
export function amountsOf(job) {
  const [cpus, memory] = [job.cpus ?? job.request.cpus, job.memory_mib ?? job.request.memory_mib];
  return list([cpus && counted(cpus, "CPU"), memory && `${size(memory)} of memory`]);
}

/** @param {Work} job */
export function wants(job) {
  const { gpu_count, gpu_ids, model, min_gpu_memory_mib, share_mib, preemptible } = job.request;
  return list([
    gpu_ids ? `GPU ${gpu_ids.join(", ")}` : counted(gpu_count ?? 0, "GPU"),
    model,
    min_gpu_memory_mib && `at least ${size(min_gpu_memory_mib)}`,
    share_mib && `${size(share_mib)} share`,
    amountsOf(job),
    preemptible && "preemptible",
  ]);
}

/**
 * When a running job is ended, by its time limit or by a drain. A lease is renewed, so it is no such end.
 * @type {(attempt: Allocation) => {at: number, isDrain: boolean}?}
 */
export function deadlineOf({ granted_at, time_limit_seconds: limit, drain_at, kill_at }) {
  const own = kill_at ? Date.parse(kill_at) : granted_at && limit ? Date.parse(granted_at) + limit * 1000 : Infinity;
  const at = Math.min(own, drain_at ? Date.parse(drain_at) : Infinity);
  return at === Infinity ? null : { at, isDrain: at < own };
}

/**
 * How long a running job has run, and what ends it.
 * @param {Allocation} attempt
 */
export function timingOf(attempt) {
  const { state, request, granted_at, created_at } = attempt;
  const [age, end] = [`for ${duration(now() - Date.parse(granted_at ?? created_at))}`, deadlineOf(attempt)];
  if (state === "releasing") return `${age} · ending`;
  return list([
    age,
    end && `${duration(end.at - now())} left${end.isDrain ? " until a drain" : ""}`,
    request.lease_seconds && `lease of ${duration(request.lease_seconds * 1000)}`,
  ]);
}

/** @param {string} moment */
export const ago = (moment) => `${duration(now() - Date.parse(moment))} ago`;

/** @param {Allocation} attempt */
export const runTimeOf = ({ granted_at: start, released_at: end }) =>
  start && duration((end ? Date.parse(end) : now()) - Date.parse(start));
