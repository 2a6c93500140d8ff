// A job, wherever it is shown: its owner's colour, its heading, and what it has asked for.

/** @import {Job, JobRequest} from "./agent.js" */
import { now } from "./agent.js";
import { button, folded, make } from "./dom.js";
import { duration, gpuCount, list, size } from "./words.js";

/** Turning by this angle never comes back to a hue, and keeps any number of them far apart. */
const GOLDEN_ANGLE = 137.508;
const SHADES = 3;
/** @type {Map<string?, number>} */
const owners = new Map();

/** @param {string?} owner */
export const nameOf = (owner) => owner?.replace(/^(user|client):/, "") ?? "no owner";

/** @type {(element: HTMLElement, owner: string?) => HTMLElement} */
export function coloured(element, owner) {
  const number = owners.get(owner) ?? owners.size;
  owners.set(owner, number);
  element.style.setProperty("--hue", ((260 + number * GOLDEN_ANGLE) % 360).toFixed(1));
  element.style.setProperty("--shade", String(number % SHADES));
  return element;
}

/** @param {string?} owner */
export const badgeOf = (owner) => coloured(make("span.owner", nameOf(owner)), owner);

/** @param {Job} job */
export const labelsOf = ({ request }) =>
  Object.entries(request.labels ?? {})
    .map((pair) => pair.join("="))
    .join(" ");

/**
 * Its owner, name, id and labels, and the way to its details.
 * @param {Job} job
 */
export function headingOf(job) {
  const [{ name }, labels] = [job.request, labelsOf(job)];
  const details = button("Details", "job", job.id, { class: "small", "aria-label": `Details of ${job.id}` });
  return [
    make(
      "div.job",
      badgeOf(job.owner),
      " ",
      name && make("span.name", `${name} `),
      make("span.id", job.id),
      " ",
      details,
    ),
    labels && folded("labels.muted", labels),
  ];
}

/** @param {JobRequest} request */
export const wants = ({ gpu_count, gpu_ids, model, min_gpu_memory_mib, share_mib, preemptible }) =>
  list([
    gpu_ids ? `GPU ${gpu_ids.join(", ")}` : gpuCount(gpu_count ?? 0),
    model,
    min_gpu_memory_mib && `at least ${size(min_gpu_memory_mib)}`,
    share_mib && `${size(share_mib)} share`,
    preemptible && "preemptible",
  ]);

/**
 * How long a running job has run, and what ends it. A lease is renewed, so it is no time left.
 * @param {Job} job
 */
export function timingOf({ state, request, granted_at, created_at, time_limit_seconds: limit }) {
  const age = now() - Date.parse(granted_at ?? created_at);
  if (state === "releasing") return `for ${duration(age)} · ending`;
  return list([
    `for ${duration(age)}`,
    limit && `${duration(limit * 1000 - age)} left`,
    request.lease_seconds && `lease of ${duration(request.lease_seconds * 1000)}`,
  ]);
}

/** @param {Job} job */
export function endingOf({ release_detail, exit_code }) {
  if (release_detail) return release_detail;
  if (exit_code === null) return "It has ended.";
  return exit_code === 0 ? "It finished with exit code 0." : `It failed with exit code ${exit_code}.`;
}
