// Amounts as people write them.

const dates = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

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
 * In the reader's time zone.
 * @param {string | number} moment
 */
export const time = (moment) => dates.format(new Date(moment));

/** @param {number} count */
export const gpuCount = (count) => `${count} ${count === 1 ? "GPU" : "GPUs"}`;

/** @param {string} text */
export const sentence = (text) => `${text.replace(/^it\b/, "It")}.`;

/** @param {(string | number | false | null | undefined)[]} parts */
export const list = (parts) => parts.filter(Boolean).join(" · ");
