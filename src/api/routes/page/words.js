// Amounts and times as people write them.

/** @type {Intl.DateTimeFormatOptions} */
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23", timeZoneName: "short" };
const clocks = new Intl.DateTimeFormat([], CLOCK);
const dates = new Intl.DateTimeFormat([], { ...CLOCK, year: "numeric", month: "short", day: "numeric" });

/** @param {number} ms */
export function duration(ms) {
  const minutes = Math.floor(ms / 60000);
  /** @type {(large: string, small: number, unit: string) => string} */
  const both = (large, small, unit) => (small > 0 ? `${large} ${small}${unit}` : large);
  if (minutes < 1) return `${Math.max(0, Math.floor(ms / 1000))}s`;
  if (minutes < 60) return `${minutes}m`;
  if (minutes < 1440) return both(`${Math.floor(minutes / 60)}h`, minutes % 60, "m");
  return both(`${Math.floor(minutes / 1440)}d`, Math.floor(minutes / 60) % 24, "h");
}

/**
 * In hours from one hour on, since days of GPU time are hard to picture.
 * @param {number} seconds
 */
export const gpuTime = (seconds) => (seconds < 3600 ? duration(seconds * 1000) : `${(seconds / 3600).toFixed(1)} h`);

/** @param {number} mib */
export const size = (mib) => (mib < 1024 ? `${mib} MiB` : `${Number((mib / 1024).toFixed(mib < 10240 ? 1 : 0))} GiB`);

/** @param {number} joules */
export const energy = (joules) =>
  joules < 3600000 ? `${(joules / 3600).toFixed(1)} Wh` : `${(joules / 3600000).toFixed(1)} kWh`;

/**
 * In the reader's time zone, which it names. Today's date is left out.
 * @param {string | number} moment
 */
export function time(moment) {
  const date = new Date(moment);
  return (date.toDateString() === new Date().toDateString() ? clocks : dates).format(date);
}

/** @param {number} moment */
export const timeOfDay = (moment) => clocks.format(moment);

/**
 * A sentence from the agent, which writes its times in UTC.
 * @param {string} text
 */
export const localised = (text) =>
  text.replace(/(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d) UTC/g, (found, day, clock) => {
    const moment = Date.parse(`${day}T${clock}Z`);
    return Number.isNaN(moment) ? found : time(moment);
  });

/** @type {(count: number, thing: string) => string} */
export const counted = (count, thing) => `${Number(count.toFixed(3))} ${thing}${count === 1 ? "" : "s"}`;

/**
 * As in `0-3, 6`.
 * @param {number[]} rising
 */
export function ranges(rising) {
  const starts = rising.filter((one, n) => rising[n - 1] !== one - 1);
  const ends = rising.filter((one, n) => rising[n + 1] !== one + 1);
  return starts.map((start, n) => (start === ends[n] ? start : `${start}-${ends[n]}`)).join(", ");
}

/**
 * Quoted as a shell would need it. A batch script is given as it was submitted.
 * @param {string[]} command
 */
export function commandLine(command) {
  const script = command[1] === "slurm-script" && command.includes("--") && command.slice(command.indexOf("--") + 1);
  const words = script ? ["sbatch", ...script.slice(script[0] === "(null)" ? 1 : 0)] : command;
  const plain = /^[\p{Alphabetic}\p{N}\-_./=:,+@%…]+$/u;
  return words.map((word) => (plain.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
}

/** @param {string} text */
export const sentence = (text) =>
  `${text.replace(/^(it|its|the|a|only|with)\b(?= )/, (word) => word[0].toUpperCase() + word.slice(1))}.`;

/** @param {(string | number | false | null | undefined)[]} parts */
export const list = (parts) => parts.filter(Boolean).join(" · ");
