// The jobs that wait, and the reservations.

/** @import {Allocation, Host, Reservation} from "./types.js" */
import { button, chosen } from "./address.js";
import { now, PAGE_ROWS, queue, whole } from "./agent.js";
import { fill, folded, make, part, row, table } from "./dom.js";
import { whomOf } from "./gpus.js";
import { headingOf, wants } from "./jobs.js";
import { progressOf } from "./marks.js";
import { reasonOf, startOf } from "./summary.js";
import { duration, ranges, time } from "./words.js";

export function drawQueue() {
  if (!queue.value) return;
  const [{ first, waiting, arrays = [] }, offset] = [queue.value, whole(chosen().queue)];
  if (waiting === 0) return fill("queue", [make("p.muted", "No job is waiting.")]);
  /** @param {Allocation} job */
  const waitingRow = (job) => {
    const array = arrays.find(({ next }) => next === job.id);
    return row(
      array?.id ?? job.id,
      String(job.queue_position),
      [...headingOf(job, array?.id), array && progressOf(array.members)],
      array ? `${array.members.states.queued ?? 1} × ${wants(job)}` : wants(job),
      [folded("why", reasonOf(job)), make("p.start.muted", startOf(job))],
      duration(now() - Date.parse(job.created_at)),
    );
  };
  const [rows, hasMore] = [first.slice(0, PAGE_ROWS).map(waitingRow), first.length > PAGE_ROWS];
  const pages = make(
    "div.pages",
    button("Previous", offset > 0 && { queue: offset > PAGE_ROWS ? String(offset - PAGE_ROWS) : "" }),
    make("span.muted", `${waiting} wait in all`),
    button("Next", hasMore && { queue: String(offset + PAGE_ROWS) }),
  );
  fill("queue", [
    rows.length > 0
      ? table(["#", "Job", "Wants", "Why it waits", "Waited"], rows)
      : make("p.muted", "The queue ends before this page."),
    (offset > 0 || hasMore) && pages,
  ]);
}

/** @param {Host} host */
export function drawReservations({ reservations, gpus }) {
  /** @param {Reservation} reservation */
  const reservationRow = (reservation) => {
    const { id, gpu_ids, from, until, reason, in_the_way } = reservation;
    const late = in_the_way.length > 0 && folded("late.muted", `May still run then: ${in_the_way.join(", ")}`);
    return row(
      id,
      [make("span.id", id), reason && folded("why.muted", reason)],
      ranges(gpus.filter((gpu) => gpu_ids.includes(gpu.id)).map((gpu) => gpu.index)),
      whomOf(reservation),
      [`${Date.parse(from) <= now() ? "Now" : time(from)} until ${time(until)}`, late],
    );
  };
  part("reservations-section").hidden = reservations.length === 0;
  fill("reservations", [table(["Reservation", "GPUs", "For", "When"], reservations.map(reservationRow))]);
}
