// What every panel shares. A name from a run reaches the page through `element`, and Plotly through `plain`.
"use strict";

const COLOURS = `#2f62d9 #e8830c #14996b #9b51e0 #00a3c4 #8c6239 #e0569b #76840f #475467 #d4b106
  #8fb0f5 #f5b97a #7fd3ae #c9a3f0 #16307a #8a1c1c #0b5238 #f2a3c8 #a9b3c1 #511f85`.split(/\s+/);
const NONFINITE = "#f01e2c",
  CHANGED = "#ff5ce1",
  ZERO = "#c3c9d4",
  INK = "#1c2433";

const byId = (id) => document.getElementById(id);
const plain = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const shorten = (name) => (name.length > 32 ? `${name.slice(0, 12)}…${name.slice(-19)}` : name);
const range = (length) => Array.from({ length }, (_, index) => index);
const percent = (share) => `${+(100 * share).toFixed(1)}%`;
const stepsText = (first, last) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))];

function number(value) {
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5)
    ? value.toExponential(2).replace(/\.?0+e/, "e")
    : `${+value.toPrecision(3)}`;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function legendEntry(symbol, colour, label) {
  const mark = element("i", "", symbol);
  mark.style.color = colour;
  return element("span", "", mark, label);
}

function choice(label, options, chosen, onChange) {
  const select = element("select", "", ...options.map((option) => new Option(option)));
  Object.assign(select, { selectedIndex: chosen, ariaLabel: label, onchange: onChange, hidden: options.length < 2 });
  return select;
}

// What a panel shows when the run lacks its data.
function missing(sentence, spec) {
  return element(
    "div",
    "empty",
    `${sentence} Run with `,
    element("code", "", "hooks=health"),
    ", or add this spec:",
    element("pre", "", spec),
  );
}

function clear(node) {
  node.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  node.replaceChildren();
}

async function inflate(base64) {
  const binary = atob(base64),
    bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// Turns each packed array within `content` into a Float32Array, or a list of them for a matrix.
async function unpack(content) {
  if (content === null || typeof content !== "object") return content;
  if (typeof content.packed !== "string") {
    for (const [key, value] of Object.entries(content))
      if (typeof value === "object") content[key] = await unpack(value);
    return content;
  }
  const planes = await inflate(content.packed),
    count = planes.length / 4,
    bytes = new Uint8Array(planes.length);
  for (let plane = 0; plane < 4; plane++)
    for (let i = 0; i < count; i++) bytes[4 * i + plane] = planes[plane * count + i];
  const values = new Float32Array(bytes.buffer),
    [rows, columns] = content.shape;
  return columns === undefined ? values : range(rows).map((row) => values.subarray(row * columns, (row + 1) * columns));
}

// One tensor's lowest and highest value in each bin of steps, or null if it never had this field.
function envelope(grid, field, tensor) {
  const held = grid.fields[field];
  if (!held) return null;
  held.rows ??= new Map(Array.from(held.tensors, (id, row) => [id, row]));
  const row = held.rows.get(tensor.id);
  return row === undefined ? null : { low: (held.low ?? held.high)[row], high: (held.high ?? held.low)[row] };
}

function draw(node, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: "#eef0f5", zeroline: false, exponentformat: "e" };
  return Plotly.newPlot(
    node,
    traces,
    {
      height: 200,
      margin: { l: 54, r: 10, t: 10, b: 40 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#667085" },
      showlegend: false,
      hovermode: "closest",
      hoverlabel: { namelength: -1 },
      xaxis: { ...axis, exponentformat: "SI", title: { text: "step", standoff: 4 }, linecolor: "#cdd3de", ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...layout,
    },
    { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] },
  );
}

// Whole steps only, however few there are.
const stepAxis = (steps) => ({ range: [-0.5 - steps / 50, steps * 1.02 - 0.5], ...(steps <= 8 && { dtick: 1 }) });

// A log axis where the values span more than two powers of ten, and none would drop out.
function valueAxis(traces) {
  const values = traces.filter((trace) => !trace.yaxis).flatMap((trace) => trace.y);
  const low = values.reduce((a, b) => Math.min(a, b), Infinity),
    high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  if (low === high && low) return { range: [Math.min(0, 2 * low), Math.max(0, 2 * low)] };
  return low > 0 && high >= 100 * low ? { type: "log", dtick: Math.ceil(Math.log10(high / low) / 6) } : {};
}

// A line, within a band from `low` to `high` if those are given. The band's outline shows a spike of one bin.
function lineTraces({ step, value, low, high }, colour, name) {
  const x = Array.from(step),
    traces = [];
  if (low) {
    const edge = { x, mode: "lines", line: { width: 0.6, color: `${colour}70` }, name, hoverinfo: "x+y+name" };
    traces.push(
      { ...edge, y: Array.from(low) },
      { ...edge, y: Array.from(high), fill: "tonexty", fillcolor: `${colour}2b` },
    );
  }
  const mode = x.length <= 16 ? "lines+markers" : "lines",
    marker = { size: 5, color: colour };
  traces.push({
    x,
    y: Array.from(value),
    mode,
    marker,
    line: { width: 1.5, color: colour },
    name,
    hoverinfo: "x+y+name",
  });
  return traces;
}

// Crosses along the top edge, on an axis of their own, since these points have no height.
const TOP_AXIS = { yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } };

function nonfiniteTrace(steps, name) {
  const x = Array.from(steps),
    marker = { symbol: "x", size: 8, color: NONFINITE };
  return {
    x,
    y: x.map(() => 0.96),
    yaxis: "y2",
    mode: "markers",
    marker,
    name: `${name} not finite`,
    hoverinfo: "x+name",
  };
}
