// Values as people read them.

const NONE = "–";
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
];
const SMALLEST_P_SHOWN = 1e-12;

// Only none is 0%, and only all is 100%: a share close to either gets more decimals.
function rounded(share, decimals) {
  const value = Number((100 * share).toFixed(decimals));
  const misleads = (value === 0 || value === 100) && value !== 100 * share;
  return misleads && decimals < 5 ? rounded(share, decimals + 1) : value;
}

export const percent = (share) => (share == null ? NONE : `${rounded(share, 1)}%`);

export const wholePercent = (share) => `${rounded(share, 0)}%`;

export const pValue = (p) => (p < SMALLEST_P_SHOWN ? `p < ${SMALLEST_P_SHOWN}` : `p = ${number(p)}`);

export function number(value) {
  if (value == null) return NONE;
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function duration(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(Math.max(seconds, 0) / size)} ${unit}`;
}

export const words = (name) => (name ?? "").replaceAll("_", " ");

export const text = (value, indent) =>
  typeof value === "string" ? value : JSON.stringify(value ?? null, null, indent);

// What a run can be judged by. `inTest` is its name among a test's metrics.
// `before` and `after` are its names in a result.
const metric = (title, format, inTest, more) => ({
  title,
  format,
  inTest,
  before: `baseline_${inTest}`,
  after: inTest,
  test: "permutation test",
  highest: format === percent ? 1 : undefined,
  ...more,
});
export const METRICS = {
  success_rate: metric("Success rate", percent, "success_rate", { after: "task_success_rate", test: "sign test" }),
  mean_reward: metric("Mean reward", number, "mean_reward", { before: "baseline_avg_reward", after: "avg_reward" }),
  loss: metric("Held-out loss", number, "heldout_loss"),
  win_rate: metric("Judged win rate", percent, "win_rate"),
  preference_accuracy: metric("Preference accuracy", percent, "preference_accuracy"),
};

export const fitnessFormat = (metric) => (metric === "success_rate" ? percent : number);
