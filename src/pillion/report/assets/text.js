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

function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? "–"; // NaN and the infinities come as strings
  const size = Math.abs(value);
  if (size >= 1e4 && size < 1e9 && digits <= 6) return count(value);
  const short = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e9) ? short.toExponential().replace("+", "") : String(short);
}

/** Labels for an axis, with as many digits as tell them apart. */
function ticks(values) {
  for (let digits = 3; ; digits++) {
    const labels = values.map((value) => (value == null ? "" : tick(value, digits)));
    const shown = labels.filter(Boolean);
    if (new Set(shown).size === shown.length || digits > 14) return labels;
  }
}

function tick(value, digits) {
  const size = Math.abs(value);
  if (size < 1e4 || size >= 1e12) return number(value, Math.max(digits, 4));
  const [unit, suffix] = size >= 1e9 ? [1e9, "G"] : size >= 1e6 ? [1e6, "M"] : [1e3, "k"];
  return Number((value / unit).toPrecision(digits + 1)) + suffix;
}

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${String(minutes % 60).padStart(2, "0")} min`;
}

function showTooltip(x, y, rows) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !rows.length;
  tooltip.replaceChildren(...rows);
  const fits = x + 28 + tooltip.offsetWidth < innerWidth;
  tooltip.style.left = `${Math.max(fits ? x + 16 : x - 16 - tooltip.offsetWidth, 0)}px`;
  tooltip.style.top = `${Math.max(Math.min(y + 12, innerHeight - tooltip.offsetHeight - 8), 0)}px`;
}

const hideTooltip = () => showTooltip(0, 0, []);
