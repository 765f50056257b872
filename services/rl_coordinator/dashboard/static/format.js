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
export const METRICS = {
  success_rate: { title: "Success rate", format: percent, inTest: "success_rate", test: "sign test", highest: 1 },
  mean_reward: { title: "Mean reward", format: number, inTest: "mean_reward", test: "permutation test" },
  loss: { title: "Held-out loss", format: number, inTest: "heldout_loss", test: "permutation test" },
  win_rate: { title: "Judged win rate", format: percent, inTest: "win_rate", test: "permutation test", highest: 1 },
  preference_accuracy: {
    title: "Preference accuracy",
    format: percent,
    inTest: "preference_accuracy",
    test: "permutation test",
    highest: 1,
  },
};

export const fitnessFormat = (metric) => (metric === "success_rate" ? percent : number);
