// The jobs that wait, and the reservations.

/** @import {Job, Reservation, State} from "./agent.js" */
import { choices, now, QUEUE_PAGE } from "./agent.js";
import { button, fill, folded, make, part, row, table } from "./dom.js";
import { headingOf, wants } from "./jobs.js";
import { duration, sentence, time } from "./words.js";

/** @param {State} state */
export function drawQueue({ queue: { first, waiting } }) {
  if (waiting === 0) return fill("queue", [make("p.muted", "No job is waiting.")]);
  const [offset, shown] = [Number(choices.offset), first.map((job) => job.queue_position)];
  /** @type {(text: string, to: number) => HTMLElement} */
  const turn = (text, to) =>
    button(text, "offset", to, { "data-key": text, ...((to < 0 || to >= waiting) && { disabled: "" }) });
  const pages = make(
    "div.pages",
    turn("Previous", offset - QUEUE_PAGE),
    make("span.muted", shown.length > 0 && `${shown[0]} to ${shown.at(-1)} of ${waiting}`),
    turn("Next", offset + QUEUE_PAGE),
  );
  fill("queue", [table(["#", "Job", "Wants", "Why it waits"], first.map(waitingRow)), waiting > QUEUE_PAGE && pages]);
}

/** @param {Job} job */
function waitingRow(job) {
  const waited = make("p.muted", `Has waited ${duration(now() - Date.parse(job.created_at))}.`);
  const why = [folded("why", sentence(job.waiting?.detail ?? "It is starting")), make("p.start", startOf(job))];
  return row(job.id, String(job.queue_position), headingOf(job), wants(job.request), [...why, waited]);
}

/** @param {Job} job */
export const startOf = ({ estimated_start: at }) =>
  at ? `Starts by ${time(at)} (in ${duration(Date.parse(at) - now())}), going by the time limits.` : "";

/** @param {State} state */
export function drawReservations({ reservations, gpus }) {
  /** @param {Reservation} reservation */
  const reservationRow = ({ id, gpu_ids, from, until, users, groups, reason, in_the_way }) => {
    const indexes = gpus.filter((gpu) => gpu_ids.includes(gpu.id)).map((gpu) => gpu.index);
    const whom = [...users, ...groups.map((group) => `the group ${group}`)].join(", ") || "maintenance";
    const late = in_the_way.length > 0 && folded("late.muted", `May still run then: ${in_the_way.join(", ")}`);
    const when = `${Date.parse(from) <= now() ? "Now" : time(from)} until ${time(until)}`;
    return row(id, [make("span.id", id), reason && folded("why.muted", reason)], indexes.join(", "), whom, [
      when,
      late,
    ]);
  };
  part("reserved").hidden = reservations.length === 0;
  fill("reservations", [table(["Reservation", "GPUs", "For", "When"], reservations.map(reservationRow))]);
}
