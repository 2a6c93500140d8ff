// A copy of the agent's state, kept up to date.

/**
 * @typedef {{name: string, enforcing: boolean, cordoned: boolean, cgroup_version: string,
 *   warnings: {detail: string}[]}} NodeReport
 * @typedef {{pid: number, user: string?, program: string?, memory_mib: number?, allocation: string?,
 *   only_draws?: boolean}} Process
 * @typedef {{id: string, index: number, model: string?, pci_address: string?, memory_mib: number?,
 *   memory_used_mib: number?, utilization_percent: number?, temperature_celsius: number?, idle_since: string?,
 *   available: boolean, allocations: string[], withheld: {reason: string, detail: string?, fix?: string}[],
 *   processes: Process[]}} Gpu
 * @typedef {{gpu_count?: number, gpu_ids?: string[], model?: string, min_gpu_memory_mib?: number, share_mib?: number,
 *   lease_seconds?: number, preemptible?: boolean, name?: string, labels?: Record<string, string>}} JobRequest
 * @typedef {{gpu_seconds: number, idle_gpu_seconds: number?, energy_joules: number?}} Amounts
 * @typedef {{id: string, state: string, owner: string?, request: JobRequest, gpus: {id: string, index: number}[],
 *   queue_position: number?, waiting: {detail: string}?, estimated_start: string?, priority: number,
 *   time_limit_seconds: number?, command: string[]?, created_at: string, granted_at: string?, released_at: string?,
 *   release_detail: string?, exit_code: number?, idle_seconds: number?,
 *   stats: Amounts & {mean_utilization_percent: number?, peak_gpu_memory_mib: number?}}} Job
 * @typedef {{id: string, gpu_ids: string[], from: string, until: string, users: string[], groups: string[],
 *   reason: string?, in_the_way: string[]}} Reservation
 *
 * @typedef {object} State
 * @property {NodeReport} node
 * @property {Gpu[]} gpus
 * @property {{a: string, b: string, score: number}[]} links
 * @property {Map<string, Job>} running
 * @property {Job[]} ended Oldest first.
 * @property {{waiting: number, first: Job[]}} queue The part that the reader has chosen.
 * @property {Reservation[]} reservations
 * @property {(Amounts & {key: string?, jobs: number})[]} usage The largest first.
 * @property {Job?} job The one that the reader has opened, unless the agent has forgotten it.
 *
 * @typedef {{changed: (state: State) => void, silent: () => void}} Listener
 */

/** The agent lists no more ended jobs than this. */
export const MOST_ENDED = 1000;
export const QUEUE_PAGE = 50;
const POLL_MS = 2000;
const LEAST_PAUSE_MS = 250;
const USAGE_MS = 10000;
/** With the pause between polls, an agent that has stopped is noticed within seven seconds. */
const SILENT_MS = 5000;
const GIVE_UP_MS = 30000;
const DAY_MS = 86400000;

/** What the reader has chosen to see. An empty one is not chosen, and `days` is then all time. */
export const choices = { offset: "0", days: "7", minutes: "", job: "", gpu: "" };

export class Unauthenticated extends Error {}

let skew = 0;
let endPause = () => {};
let isPollDue = false;

/** The time on the agent's clock. */
export const now = () => Date.now() + skew;

/** @param {number} ms */
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Brings the next poll forward. */
export function pollSoon() {
  isPollDue = true;
  endPause();
}

/**
 * Follows the agent until `signal` aborts or a request fails, or until it says that events were missed.
 * @param {string?} token
 * @param {AbortSignal} signal
 * @param {Listener} listener
 */
export async function follow(token, signal, listener) {
  /** @type {(path: string) => Promise<any>} */
  const get = async (path) => {
    const timer = setTimeout(listener.silent, SILENT_MS);
    try {
      const response = await request(path, token, AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]));
      return response.ok ? await response.json() : null;
    } finally {
      clearTimeout(timer);
    }
  };
  // Events go on from the first list, so they repeat whatever the later ones are ahead by.
  const active = await get("allocations?state=active");
  const [node, { links }, releasing, released] = await Promise.all(
    ["node", "links", "allocations?state=releasing", "allocations?state=released"].map(get),
  );
  const running = new Map([...active.allocations, ...releasing.allocations].map((job) => [job.id, job]));
  const state = /** @type {State} */ ({ node, links, running, ended: released.allocations });
  let seen = active.revision;
  const poll = poller(state, get, () => seen);
  await poll();
  listener.changed(state);

  const listen = async () => {
    const stream = await request("events", token, signal, { "Last-Event-ID": String(seen) });
    for await (const { id, event, data } of events(stream)) {
      if (event === "reset") return;
      seen = Number(id);
      apply(state, event, JSON.parse(data));
      listener.changed(state);
    }
  };
  const keepPolling = async () => {
    for (;;) {
      await pause(LEAST_PAUSE_MS);
      if (!isPollDue)
        await Promise.race([pause(POLL_MS - LEAST_PAUSE_MS), new Promise((end) => (endPause = () => end(0)))]);
      await poll();
      listener.changed(state);
    }
  };
  // A browser has six connections to a host, so a tab in the background must not keep one. It polls for its title.
  await Promise.race(document.hidden ? [keepPolling()] : [listen(), keepPolling()]);
}

/**
 * Gives the function that fetches what changes without an event: readings, the queue's order and reasons, and sums.
 * @param {State} state
 * @param {(path: string) => Promise<any>} get
 * @param {() => number} lastEvent
 */
function poller(state, get, lastEvent) {
  const names = () => state.gpus?.map((gpu) => gpu.id).join();
  let usage = { days: "", at: 0 };
  return async () => {
    isPollDue = false;
    const [before, { offset, days, job }] = [names(), choices];
    const [list, queue, { reservations }, opened] = await Promise.all([
      get("gpus"),
      get(`queue?offset=${offset}&limit=${QUEUE_PAGE}`),
      get("reservations"),
      job ? get(`allocations/${job}`) : null,
    ]);
    Object.assign(state, { queue, reservations, job: opened });
    if (!state.gpus || list.revision >= lastEvent()) state.gpus = list.gpus;
    if (before !== undefined && names() !== before) state.links = (await get("links")).links;
    if (queue.first.length === 0 && offset !== "0") {
      choices.offset = "0";
      pollSoon();
    }
    if (days !== usage.days || Date.now() - usage.at > USAGE_MS) {
      const since = days && `?since=${new Date(now() - Number(days) * DAY_MS).toISOString()}`;
      state.usage = (await get(`usage${since}`)).usage;
      usage = { days, at: Date.now() };
    }
  };
}

/**
 * Only an answer of 404 is no failure.
 * @type {(path: string, token: string?, signal: AbortSignal, headers?: Record<string, string>) => Promise<Response>}
 */
async function request(path, token, signal, headers = {}) {
  if (token) headers.Authorization = `Bearer ${token}`;
  const response = await fetch(`v1/${path}`, { headers, signal, cache: "no-store" });
  if (response.status === 401) throw new Unauthenticated();
  if (!response.ok && response.status !== 404) throw new Error((await response.json()).detail);
  // The header has whole seconds, so only a larger difference tells anything.
  const difference = Date.parse(response.headers.get("date") ?? "") - Date.now();
  skew = Math.abs(difference) > 5000 ? difference : 0;
  return response;
}

/** @type {(state: State, event: string, data: any) => void} */
function apply(state, event, data) {
  if (event === "node") {
    state.node = data;
  } else if (event === "gpu") {
    state.gpus = state.gpus.map((gpu) => (gpu.id === data.id ? data : gpu));
  } else if (event === "allocation") {
    if (data.state === "active" || data.state === "releasing") state.running.set(data.id, data);
    else state.running.delete(data.id);
    if (data.state === "released") {
      const others = state.ended.filter((one) => one.id !== data.id || one.created_at !== data.created_at);
      state.ended = [...others, data].slice(-MOST_ENDED);
    }
    pollSoon();
  }
}

/**
 * The agent's server-sent events. `EventSource` cannot send a token.
 * @param {Response} response
 * @returns {AsyncGenerator<Record<string, string>>}
 */
async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader?.read(); chunk?.value !== undefined; chunk = await reader?.read()) {
    const blocks = (rest + chunk.value).split("\n\n");
    rest = blocks.pop() ?? "";
    for (const block of blocks) {
      const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: ?(.*)/s)));
      if (fields.event) yield fields;
    }
  }
}
