// Values as people read them.

const NONE = "–";
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
];

export const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);

export function number(value) {
  if (value == null) return NONE;
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function span(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(Math.max(seconds, 0) / size)} ${unit}`;
}

export const words = (name) => (name ?? "").replaceAll("_", " ");

export const text = (value, indent) =>
  typeof value === "string" ? value : JSON.stringify(value ?? null, null, indent);
