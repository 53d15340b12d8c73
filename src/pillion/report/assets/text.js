// Elements and formats. Whatever comes from a run enters the page as a text node, never as markup.

const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

function printable(text) {
  return String(text).replace(CONTROL, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

/** `el("td.number", ...children)`. Children that are null or false are left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : printable(child));
  }
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const dot = (name) => styled(el("span.dot"), { background: `var(--${name})` });
const count = (value) => Math.round(value).toLocaleString("en-US");
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const moment = (time) => new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
const clamp = (value, low, high) => Math.max(Math.min(value, high), low);
const pill = (status) => el(`span.pill.${toneOf(status)}`, status);
const toneOf = (status) => ({ finished: "good", running: "accent", paused: "warn" })[status] ?? "bad";
const tableOf = (header, rows) => el("table", el("tr", header), rows);

/** After Back, a browser would fill it in as it was, and tell the page nothing. */
const input = (properties) => Object.assign(el("input"), { autocomplete: "off", ...properties });

/** With at least so many significant digits. From a thousand on, with seven, or the decimals would all be lost. */
function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? "–"; // NaN and the infinities come as strings
  const size = Math.abs(value);
  if (size >= 1e3 && size < 1e9) {
    const whole = String(Math.trunc(size)).length;
    return value.toLocaleString("en-US", { maximumSignificantDigits: Math.max(digits, whole, 7) });
  }
  const short = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e9) ? short.toExponential().replace("+", "") : String(short);
}

/** The fewest digits with which values that differ also read differently. */
function digitsFor(values, digits = 4) {
  const distinct = [...new Set(values.filter(Number.isFinite))];
  while (digits < 15 && new Set(distinct.map((value) => number(value, digits))).size < distinct.length) digits++;
  return digits;
}

/** Labels for an axis. They are shortened, as in 20k, only where that loses nothing. */
function ticks(values) {
  const shortened = (value) => {
    const size = Math.abs(value);
    if (size < 1e3 || size >= 1e12) return number(value, 14);
    const [unit, suffix] = size >= 1e9 ? [1e9, "G"] : size >= 1e6 ? [1e6, "M"] : [1e3, "k"];
    return number(value / unit, 14) + suffix;
  };
  const given = values.filter((value) => value != null);
  const isRound = (value) => Number(value.toPrecision(4)) === Number(value.toPrecision(14));
  const shortens = given.every(isRound) && given.some((value) => Math.abs(value) >= 1e4);
  return values.map((value) => (value == null ? "" : shortens ? shortened(value) : number(value, 14)));
}

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${String(minutes % 60).padStart(2, "0")} min`;
}
