// Numbers and times as people read them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB"];

export const compact = (number) => COMPACT.format(number);

export const percent = (share) => `${(100 * share).toFixed(2)}%`;

export const share = (part) => `${Number((100 * part).toPrecision(3))}%`;

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function size(bytes) {
  let unit = 0;
  for (; bytes >= 999.95 && unit < SIZE_UNITS.length - 1; unit++) bytes /= 1000;
  return `${bytes.toFixed(unit ? 1 : 0)} ${SIZE_UNITS[unit]}`;
}

export function duration(seconds) {
  const [whole, minutes] = [Math.round(seconds), Math.round(seconds / 60)];
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  if (whole < 60) return `${whole} s`;
  if (whole < 600) return inSixties(whole, "min", "s");
  return minutes < 60 ? `${minutes} min` : inSixties(minutes, "h", "min");
}

export const wholeDuration = (seconds) => (seconds < 10 ? `${Math.round(seconds)} s` : duration(seconds));

const inSixties = (count, large, small) =>
  `${Math.floor(count / 60)} ${large}${count % 60 ? ` ${count % 60} ${small}` : ""}`;

export const secondsBetween = (start, end) => (new Date(end) - new Date(start)) / 1000;

export function ago(time) {
  const minutes = Math.floor(secondsBetween(time, Date.now()) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(time).toLocaleDateString(undefined, { month: "short", day: "numeric" });
}

export const moment = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const clock = (time) => new Date(time).toLocaleTimeString(undefined, { timeStyle: "medium", hourCycle: "h23" });

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
