// Numbers, sizes, times and types in words.

const NUMBERS = new Intl.NumberFormat("en");
const SPANS = [
  [86400, "day"],
  [3600, "hour"],
  [60, "minute"],
  [1, "second"],
];
const TYPES = Object.entries({
  text: /^(Large)?Utf8/,
  integer: /^U?Int\d/,
  float: /^Float/,
  decimal: /^Decimal/,
  date: /^Date/,
  time: /^Time\d/,
  bytes: /^\w*Binary/,
  list: /^\w*List/,
});

/** A short name for an Arrow type. */
export function typeName(type) {
  const plain = type.replace(/^Dictionary\(\w+, /, "");
  return TYPES.find(([, pattern]) => pattern.test(plain))?.[0] ?? plain.match(/\w*/)[0].toLowerCase();
}

export function number(value) {
  return NUMBERS.format(value);
}

export function count(value, noun) {
  return `${number(value)} ${noun}${Number(value) === 1 ? "" : "s"}`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return power ? `${(size / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B` : count(size, "byte");
}

export function secondsSince(time) {
  return Math.max(0, (Date.now() - Date.parse(time)) / 1000);
}

export function duration(seconds) {
  const [length, unit] = SPANS.find(([length]) => seconds >= length) ?? SPANS.at(-1);
  return count(Math.floor(seconds / length), unit);
}

/** The gateway's times are in UTC, and are shown so. */
export function moment(time) {
  return time && time.slice(0, 19).replace("T", " ");
}

export function clip(text, length) {
  return text.length > length ? `${text.slice(0, length - 1).toWellFormed()}…` : text;
}
