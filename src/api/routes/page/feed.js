// Asking the agent the same question again and again, and knowing how far its last answer can be trusted.
//
// The page follows no stream of events. A proxy may keep those back, and a browser has only six connections to a host
// for all of its windows.

import { token } from "./login.js";

/** An answer that takes longer than this is late. */
const SILENT_MS = 5000;
const GIVE_UP_MS = 30000;
const RETRY_MS = 1000;
export const SILENT = "stale: the agent does not answer";
export const UPDATING = "updating…";

export class Unauthenticated extends Error {}
/** The agent has answered, and says why it cannot help. */
class Refused extends Error {}

/** @typedef {(path: string, query?: Record<string, string | number | boolean>) => Promise<any>} Get */

/**
 * What is not found is null. Parts of the query that are empty or false are left out.
 * @type {(signal: AbortSignal) => Get}
 */
const getter =
  (signal) =>
  async (path, query = {}) => {
    const parts = Object.entries(query).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
    const response = await fetch(`v1/${path}${parts.length > 0 ? `?${new URLSearchParams(parts)}` : ""}`, {
      headers: token() ? { Authorization: `Bearer ${token()}` } : {},
      signal: AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]),
      cache: "no-store",
    });
    if (response.status === 401) throw new Unauthenticated();
    // An error page of a proxy is no JSON, and so counts as no answer.
    const body = await response.json();
    if (!response.ok && response.status !== 404) throw new Refused(body.detail);
    return response.ok ? body : null;
  };

/** @template Question, Answer */
export class Feed {
  /** @type {{key: string, value: Answer, at: number} | undefined} */
  #answer;
  /** @type {{key: string, at: number, control: AbortController} | undefined} */
  #request;
  /** @type {{key: string, text: string, at: number} | undefined} */
  #failure;

  /**
   * @param {number} pauseMs From an answer to the next question.
   * @param {() => Question | false | undefined | ""} question Nothing while no answer is wanted.
   * @param {(get: Get, question: Question) => Promise<Answer>} load
   */
  constructor(pauseMs, question, load) {
    this.pauseMs = pauseMs;
    this.question = question;
    this.load = load;
  }

  get #key() {
    return JSON.stringify(this.question() || null);
  }

  /** The last answer to the present question. */
  get value() {
    return this.#answer?.key === this.#key ? this.#answer.value : undefined;
  }

  get answeredAt() {
    return this.#answer?.at;
  }

  /** Why what is shown of it may be out of date, or nothing. */
  get doubt() {
    if (!this.question()) return "";
    if (this.#failure?.key === this.#key) return this.#failure.text;
    if (this.#request && Date.now() - this.#request.at > SILENT_MS) return SILENT;
    if (this.#answer?.key !== this.#key) return UPDATING;
    // A browser lets a hidden tab ask only seldom, and that is not worth a word in its title.
    return !document.hidden && Date.now() - this.#answer.at > this.pauseMs + 2 * SILENT_MS ? UPDATING : "";
  }

  /** Asks if that is due, and gives whether there is news. It fails only for lack of a token. */
  async refresh() {
    const [question, key] = [this.question(), this.#key];
    if (this.#request?.key === key) return false;
    this.#request?.control.abort();
    this.#request = undefined;
    const [last, pauseMs] = this.#failure ? [this.#failure, RETRY_MS] : [this.#answer, this.pauseMs];
    if (!question || (last?.key === key && Math.abs(Date.now() - last.at) < pauseMs)) return false;
    const request = { key, at: Date.now(), control: new AbortController() };
    this.#request = request;
    const [result] = await Promise.allSettled([this.load(getter(request.control.signal), question)]);
    if (this.#request !== request) return false;
    [this.#request, this.#failure] = [undefined, undefined];
    if (result.status === "fulfilled") {
      this.#answer = { key, value: result.value, at: Date.now() };
    } else if (result.reason instanceof Unauthenticated) {
      throw result.reason;
    } else {
      const text = result.reason instanceof Refused ? `stale: ${result.reason.message}` : SILENT;
      this.#failure = { key, text, at: Date.now() };
    }
    return true;
  }
}
