// Elements and words. Text from the job only ever becomes a text node, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child !== null) element.append(child);
  return element;
}

function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function show(id, ...children) {
  const element = document.getElementById(id);
  element.replaceChildren();
  return fill(element, {}, children);
}

const UNKNOWN = "–";

function count(value) {
  return Math.round(value).toLocaleString("en-US");
}

function number(value, digits = 4) {
  if (value === null) return UNKNOWN;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e9))
    return Number(value.toPrecision(digits)).toExponential();
  return size >= 1000 ? count(value) : String(Number(value.toPrecision(digits)));
}

function percent(share, decimals = 0) {
  return share === null ? UNKNOWN : `${(100 * share).toFixed(decimals)}%`;
}

function duration(seconds) {
  if (seconds === null) return UNKNOWN;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  const two = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  if (whole < 3600) return `${Math.floor(whole / 60)}:${two(whole)}`;
  return `${Math.floor(whole / 3600)}:${two(whole / 60)}:${two(whole)}`;
}

function clock(time) {
  const date = new Date(time * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString("sv-SE", today ? { timeStyle: "medium" } : {});
}

// Round values from `low` to `high`, about so many.
function ticks(low, high, wanted, least = 0) {
  const rough = Math.max((high - low) / wanted, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.ceil(low / step);
  const length = Math.min(Math.floor(high / step) - first + 1 || 0, 20);
  return Array.from({ length }, (_, index) => (first + index) * step);
}

