// A copy of the agent's state, kept up to date.

/**
 * @typedef {{name: string, enforcing: boolean, cordoned: boolean, cgroup_version: string,
 *   warnings: {detail: string}[]}} NodeReport
 * @typedef {{id: string, index: number, model: string?, memory_mib: number?, memory_used_mib: number?,
 *   utilization_percent: number?, temperature_celsius: number?, idle_since: string?, available: boolean,
 *   allocations: string[], withheld: {reason: string, detail: string?, fix?: string}[],
 *   processes: {pid: number, user: string?, allocation: string?, only_draws?: boolean}[]}} Gpu
 * @typedef {{gpu_count?: number, gpu_ids?: string[], model?: string, min_gpu_memory_mib?: number,
 *   share_mib?: number, labels?: Record<string, string>}} Wish
 * @typedef {{id: string, state: string, owner: string?, request: Wish, gpus: {id: string}[], created_at: string,
 *   granted_at: string?, expires_at: string?, released_at: string?}} Allocation
 * @typedef {{a: string, b: string, score: number}} Link
 *
 * @typedef {object} State
 * @property {NodeReport} node
 * @property {Gpu[]} gpus
 * @property {Link[]} links
 * @property {Map<string, Allocation>} live In order of arrival, which is the order of the queue.
 * @property {Allocation[]} ended Oldest first.
 */

/** The agent lists no more released allocations than this. */
export const MOST_ENDED = 1000;
const POLL_MS = 2000;
const PATIENCE_MS = 30000;

export class Unauthenticated extends Error {}

let skew = 0;

/** The time on the agent's clock. */
export const now = () => Date.now() + skew;

/**
 * Follows the agent until `signal` aborts or a request fails, or until it says that events were missed.
 * @param {string?} token
 * @param {AbortSignal} signal
 * @param {(state: State) => void} changed
 */
export async function follow(token, signal, changed) {
  /** @type {(path: string, signal: AbortSignal, headers?: Record<string, string>) => Promise<Response>} */
  const request = async (path, signal, headers = {}) => {
    if (token) headers.Authorization = `Bearer ${token}`;
    const response = await fetch(`v1/${path}`, { headers, signal, cache: "no-store" });
    if (response.status === 401) throw new Unauthenticated();
    if (!response.ok) throw new Error((await response.json()).detail);
    // The header has whole seconds, so only a larger difference tells anything.
    const difference = Date.parse(response.headers.get("date") ?? "") - Date.now();
    skew = Math.abs(difference) > 5000 ? difference : 0;
    return response;
  };
  /** @type {(path: string) => Promise<any>} */
  const get = async (path) => (await request(path, AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]))).json();

  // Events go on from the first list, so they repeat whatever the later ones are ahead by.
  /** @type {{allocations: Allocation[], revision: number}} */
  const { allocations, revision } = await get("allocations");
  const [node, { gpus }, { links }, ended] = await Promise.all(
    ["node", "gpus", "links", "allocations?state=released"].map(get),
  );
  /** @type {State} */
  const state = { node, gpus, links, live: new Map(allocations.map((one) => [one.id, one])), ended: ended.allocations };
  const stream = await request("events", signal, { "Last-Event-ID": String(revision) });
  changed(state);

  let seen = revision;
  const listen = async () => {
    for await (const { id, event, data } of events(stream)) {
      if (event === "reset") return;
      seen = Number(id);
      apply(state, event, JSON.parse(data));
      changed(state);
    }
  };
  // Readings are not events. The links can change only with the list of GPUs.
  const poll = async () => {
    const names = () => state.gpus.map((gpu) => gpu.id).join();
    for (;;) {
      await pause(POLL_MS);
      const [before, list] = [names(), await get("gpus")];
      if (list.revision >= seen) state.gpus = list.gpus;
      if (names() !== before) state.links = (await get("links")).links;
      changed(state);
    }
  };
  await Promise.race([listen(), poll()]);
}

/** @param {number} ms */
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** @type {(state: State, event: string, data: any) => void} */
function apply(state, event, data) {
  if (event === "node") {
    state.node = data;
  } else if (event === "gpu") {
    state.gpus = state.gpus.map((gpu) => (gpu.id === data.id ? data : gpu));
  } else if (event === "allocation" && data.state !== "released") {
    state.live.set(data.id, data);
  } else if (event === "allocation") {
    state.live.delete(data.id);
    const others = state.ended.filter((one) => one.id !== data.id || one.created_at !== data.created_at);
    state.ended = [...others, data].slice(-MOST_ENDED);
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
