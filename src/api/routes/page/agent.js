// What the page asks the agent, and how often.

/** @import {Allocation, History, Host, Job, Jobs, Link, Members, Queue, Usage} from "./types.js" */
/** @import {Get} from "./feed.js" */
import { chosen } from "./address.js";
import { Feed } from "./feed.js";

export const PAGE_ROWS = 15;
export const HISTORY_MINUTES = [15, 60, 360, 1440];
/** The agent's filter for each choice of jobs, or of an array's members. */
const FILTERS = /** @type {Record<string, Record<string, string | boolean>>} */ ({
  running: { state: "active" },
  waiting: { state: "queued" },
  failed: { failed: true },
});
/** An array's row names so many of its failed members. */
const NAMED_FAILURES = 5;
const OFTEN_MS = 2000;
const DAY_MS = 86400000;
const ID = /^[A-Za-z0-9][\w-]{0,127}$/;

let skew = 0;

/** The time on the agent's clock. It stands still while the agent is away. */
export const now = () => (host.doubt ? (host.answeredAt ?? Date.now()) : Date.now()) + skew;

/**
 * A whole number from the address, which the reader may have typed.
 * @param {string} text
 */
export const whole = (text) => (/^\d{1,9}$/.test(text) ? Number(text) : 0);

export const host = new Feed(
  OFTEN_MS,
  () => true,
  /** @returns {Promise<Host>} */
  async (get) => {
    const paths = ["node", "gpus", "reservations", "allocations?state=active", "allocations?state=releasing"];
    const [node, { gpus }, { reservations }, active, releasing] = await Promise.all(paths.map((path) => get(path)));
    const running = new Map([...active.allocations, ...releasing.allocations].map((one) => [one.id, one]));
    return { node, gpus, reservations, running };
  },
);

/** It has one row more than a page, which tells whether another follows. */
export const queue = new Feed(
  OFTEN_MS,
  () => ({ offset: whole(chosen().queue) }),
  /** @returns {Promise<Queue>} */
  (get, { offset }) => get("queue", { fold: true, offset, limit: PAGE_ROWS + 1 }),
);

export const jobs = new Feed(
  OFTEN_MS,
  () => ({ search: chosen().search.trim(), show: chosen().show, after: whole(chosen().before) }),
  /** @returns {Promise<Jobs & {failures: Map<string, Job[]>}>} */
  async (get, { search, show, after }) => {
    const asked = Date.now();
    /** @type {[Jobs, Job | null]} */
    const [page, exact] = await Promise.all([
      get("jobs", { ...FILTERS[show], search, after, newest_first: true, limit: PAGE_ROWS }),
      after || show ? null : find(get, search),
    ]);
    // A search that fits few jobs has the agent read all that it keeps, so that is repeated less often.
    jobs.pauseMs = Math.min(Math.max(OFTEN_MS, 5 * (Date.now() - asked)), 8 * OFTEN_MS);
    const found = exact ? [exact, ...page.jobs.filter(({ id }) => id !== exact.id)] : page.jobs;
    return { jobs: found, next: page.next, failures: await failedMembers(get, found) };
  },
);

/**
 * The job or the member with this id or number. `412_7` is a member as Slurm names it.
 * @type {(get: Get, word: string) => Promise<Job?>}
 */
async function find(get, word) {
  const [, number, index] = word.match(/^(\d+)_(\d+)$/) ?? [];
  const array = number && (await find(get, number));
  const id = array ? `${array.id}-${index}` : word;
  return ID.test(id) ? get(`jobs/${id}`) : null;
}

/**
 * How many members have ended in a way that nobody wanted.
 * @param {Members} members
 */
export const failureCount = ({ outcomes: { succeeded, cancelled, ...failures } }) =>
  Object.values(failures).reduce((sum, count) => sum + count, 0);

/** @type {Map<string, Job[]>} */
let knownFailures = new Map();

/**
 * The first failed members of each array, by its id. They are fetched again only when its counts have changed.
 * @type {(get: Get, listed: Job[]) => Promise<Map<string, Job[]>>}
 */
async function failedMembers(get, listed) {
  const [known, byId] = [new Map(), new Map()];
  for (const { id, number, array } of listed) {
    if (!array || failureCount(array) === 0) continue;
    const key = JSON.stringify([number, array.outcomes]);
    const query = { failed: true, limit: NAMED_FAILURES };
    known.set(key, knownFailures.get(key) ?? (await get(`jobs/${id}/members`, query))?.jobs ?? []);
    byId.set(id, known.get(key));
  }
  knownFailures = known;
  return byId;
}

/** The one in the dialog. */
export const job = new Feed(OFTEN_MS, () => chosen().job, find);

/** Until the reader chooses, an array with failed members shows those. */
export const membersShown = () =>
  chosen().members || (job.value?.array && failureCount(job.value.array) > 0 ? "failed" : "all");

export const members = new Feed(
  OFTEN_MS,
  () => !!job.value?.array && { id: job.value.id, show: membersShown(), after: whole(chosen().from) },
  /** @returns {Promise<Jobs?>} */
  (get, { id, show, after }) => get(`jobs/${id}/members`, { ...FILTERS[show], after, limit: PAGE_ROWS }),
);

/** The GPU in the dialog. */
export const openGpu = () => host.value?.gpus.find(({ index }) => String(index) === chosen().gpu);

export const lastHolders = new Feed(
  OFTEN_MS,
  () => openGpu() && chosen().gpu,
  /** @returns {Promise<Allocation[]>} */
  async (get, index) => (await get(`gpus/${index}/history`))?.allocations ?? [],
);

export const gpuHistory = new Feed(
  2 * OFTEN_MS,
  () => ({ choice: HISTORY_MINUTES.find((minutes) => String(minutes) === chosen().minutes) }),
  /** @returns {Promise<History & {minutes: number}>} */
  async (get, { choice }) => {
    if (choice) return historyOf(get, choice);
    // Until the reader chooses, it is the shortest period that shows all of the last day.
    const day = await historyOf(get, Math.max(...HISTORY_MINUTES));
    const age = Math.max(0, ...day.gpus.map(({ stretches }) => Date.parse(day.until) - Date.parse(stretches[0].from)));
    const minutes = HISTORY_MINUTES.find((one) => one * 60000 >= age) ?? day.minutes;
    return minutes < day.minutes ? historyOf(get, minutes) : day;
  },
);

/**
 * It sets the page's clock too. A proxy would put its own time into the header `Date`.
 * @type {(get: Get, minutes: number) => Promise<History & {minutes: number}>}
 */
async function historyOf(get, minutes) {
  const asked = Date.now();
  const answer = await get("history", { seconds: minutes * 60 });
  const time = Date.parse(answer.until);
  // The agent has read its clock between the question and the answer.
  skew = Math.min(Math.max(skew, time - Date.now()), time - asked);
  return { ...answer, minutes };
}

export const usageDays = () => chosen().days || "7";

export const usage = new Feed(
  15 * OFTEN_MS,
  usageDays,
  /** @returns {Promise<Usage[]>} */
  async (get, days) => {
    const since = whole(days) > 0 && new Date(Math.max(0, now() - whole(days) * DAY_MS)).toISOString();
    return (await get("usage", { since })).usage;
  },
);

export const links = new Feed(
  150 * OFTEN_MS,
  () => host.value?.gpus.map(({ id }) => id),
  /** @returns {Promise<Link[]>} */
  async (get) => (await get("links")).links,
);
