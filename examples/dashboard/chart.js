// Plots the totals from /items. Keys are untrusted input, so they are inserted into the page only as text.

import { subscribe } from "./spoutline.js";

/** @typedef {{key: string, start: number, end: number, count: number, sum: number, final: boolean, revision: number}} Total */

const COLOURS = ["#2f7ed8", "#e8710a", "#1a9e6f", "#c2408f", "#8a63d2", "#b59a00", "#d9453d", "#3aa6b9"];
const MAX_WINDOWS = 120;
const MAX_KEYS = 1000;
const MAX_REVISIONS = 5;
const numberFormat = new Intl.NumberFormat(undefined, { maximumFractionDigits: 2 });
const compactFormat = new Intl.NumberFormat(undefined, { notation: "compact", maximumSignificantDigits: 3 });

/** Each key's totals by the end of their window, least recently updated key first. @type {Map<string, Map<number, Total>>} */
const keys = new Map();
/** The latest revised totals, newest first, one for each key and window. @type {Total[]} */
let revised = [];
let drawing = false;

/** @param {string} id */
const getElement = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {number} at */
const formatTime = (at) => new Date(at).toLocaleTimeString();

/** @param {Total} total */
function record(total) {
  const windows = keys.get(total.key) ?? new Map();
  keys.delete(total.key);
  keys.set(total.key, windows.set(total.end, total));
  if (windows.size > MAX_WINDOWS) windows.delete(Math.min(...windows.keys()));
  if (keys.size > MAX_KEYS) keys.delete([...keys.keys()][0]);
  if (total.revision > 0) {
    const others = revised.filter((other) => other.key !== total.key || other.start !== total.start);
    revised = [total, ...others].slice(0, MAX_REVISIONS);
  }
  if (!drawing) requestAnimationFrame(draw);
  drawing = true;
}

/**
 * @param {string} name
 * @param {Record<string, string | number>} attributes
 * @param {string} [text]
 */
function createShape(name, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [attribute, value] of Object.entries(attributes)) element.setAttribute(attribute, String(value));
  element.textContent = text;
  return element;
}

/** @param {Total[][]} series One list for each key, in order of time. */
function plot(series) {
  const { width, height } = getElement("chart").getBoundingClientRect();
  const last = Math.max(...series.flat().map((total) => total.end));
  const from = Math.max(...series.filter((line) => line.length >= MAX_WINDOWS).map((line) => line[0].end));
  const lines = series.map((line) => line.filter((total) => total.end >= from));
  const first = Math.min(last - 1, ...lines.flat().map((total) => total.end));
  const sums = lines.flat().map((total) => total.sum);
  const [minSum, maxSum] = [Math.min(0, ...sums), Math.max(0, ...sums)];
  const step = [1, 2, 5, 10]
    .map((digit) => digit * 10 ** Math.floor(Math.log10((maxSum - minSum || 1) / 5)))
    .find((candidate) => candidate * 5 >= (maxSum - minSum || 1)) ?? 1;
  const [low, high] = [Math.floor(minSum / step), Math.floor(maxSum / step) + 1];
  const x = (/** @type {number} */ at) => 56 + ((at - first) / (last - first)) * (width - 64);
  const y = (/** @type {number} */ sum) => 8 + ((high - sum / step) / (high - low)) * (height - 36);
  const points = (/** @type {Total[]} */ line) => line.map((total) => `${x(total.end)},${y(total.sum)}`).join(" ");

  const shapes = [
    createShape("text", { x: x(first), y: height - 6 }, formatTime(first)),
    createShape("text", { x: x(last), y: height - 6, "text-anchor": "end" }, formatTime(last)),
  ];
  for (let tick = low; tick <= high; tick++) {
    const level = y(tick * step);
    shapes.push(createShape("line", { class: "grid", x1: x(first), x2: x(last), y1: level, y2: level }));
    shapes.push(createShape("text", { x: 48, y: level + 4, "text-anchor": "end" }, compactFormat.format(tick * step)));
  }
  lines.forEach((line, index) => {
    const [stroke, closed] = [COLOURS[index], line.filter((total) => total.final)];
    shapes.push(createShape("polyline", { stroke, points: points(closed) }));
    shapes.push(createShape("polyline", { stroke, class: "open", points: points(line.slice(Math.max(closed.length - 1, 0))) }));
    for (const total of line) {
      shapes.push(createShape("circle", { stroke, fill: total.final ? stroke : "Canvas", r: 2.5, cx: x(total.end), cy: y(total.sum) }));
      if (total.revision > 0) shapes.push(createShape("circle", { stroke, class: "revised", r: 6, cx: x(total.end), cy: y(total.sum) }));
    }
  });
  getElement("chart").replaceChildren(...shapes);
}

/**
 * @param {Total} total
 * @param {string} colour
 */
function createRow(total, colour) {
  const state = total.revision > 0 ? `revision ${total.revision}` : total.final ? "closed" : "open";
  const cells = [total.key, formatTime(total.end), numberFormat.format(total.count), numberFormat.format(total.sum), state];
  const element = document.createElement("tr");
  element.classList.toggle("revised", total.revision > 0);
  element.style.setProperty("--colour", colour);
  for (const text of cells) element.insertCell().textContent = text;
  return element;
}

function draw() {
  drawing = false;
  if (keys.size === 0) return;
  const shown = [...keys].slice(-COLOURS.length).sort(([a], [b]) => a.localeCompare(b));
  const series = shown.map(([, windows]) => [...windows.values()].sort((a, b) => a.end - b.end));
  plot(series);
  // A key's row shows its oldest open window, which is the fullest, or else its last.
  const current = series.map((line) => line.find((total) => !total.final) ?? line[line.length - 1]);
  const shownKeys = shown.map(([key]) => key);
  const totals = [...current, ...revised.filter((total) => !current.includes(total))];
  getElement("rows").replaceChildren(...totals.map((total) => createRow(total, COLOURS[shownKeys.indexOf(total.key)] ?? "gray")));
  const others = keys.size > shown.length ? ` These are the ${shown.length} most recently updated keys.` : "";
  getElement("note").textContent = `Solid lines join closed windows. Dashed ones are still open. A ring marks a window that late readings revised.${others}`;
}

subscribe("items?from=backlog", {
  onItem: record,
  onStatus: (status) => (getElement("status").textContent = status[0].toUpperCase() + status.slice(1)),
});
addEventListener("resize", draw);
