// One layer-by-step heatmap. A row is a tensor, and rows run down in execution order.

const SPIKE = 10; // times the neighbouring cells
const MOST_RINGS = 12;
const VIRIDIS = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725"];
const AMBER = ["#f3f5f9", "#fbe3a8", "#f2b04b", "#c9731a", "#7a3d0c", "#2e1604"];

function colourAxis(values, panel, isLog) {
  const sorted = Float64Array.from(values).sort(),
    trim = sorted.length > 2000 ? 0.002 : 0; // a spike must not flatten the rest
  let low = quantile(sorted, trim) ?? 0,
    high = quantile(sorted, 1 - trim) ?? 0;
  const colours = panel.isShare ? AMBER : VIRIDIS,
    label = panel.isShare ? percent : number;
  const colorbar = { thickness: 10, outlinewidth: 0, xpad: 6, ypad: 0, exponentformat: "e" };
  if (isLog) {
    const pad = Math.max(1 - (high - low), 0) / 2; // less than a factor of ten is no drama
    [low, high] = [low - pad, high + pad];
    const stride = Math.ceil((high - low) / 6),
      first = Math.floor(low / stride) * stride;
    colorbar.tickvals = range(8).flatMap((i) =>
      (high - low < 2.5 ? [0, Math.log10(3)] : [0]).map((part) => first + i * stride + part),
    );
    colorbar.ticktext = colorbar.tickvals.map((power) => label(10 ** power));
  } else {
    [low, high] = [0, panel.isShare ? Math.ceil(4 * sorted.at(-1)) / 4 || 1 : high || 1];
    if (panel.isShare) colorbar.tickformat = ".0%";
  }
  return {
    zmin: low,
    zmax: high,
    colorbar,
    colorscale: colours.map((colour, i) => [i / (colours.length - 1), colour]),
  };
}

// As many names as fit between two rows. Zooming in brings out the others.
function rowTicks(tensors, from, to, height) {
  const first = Math.max(Math.ceil(from), 0),
    count = Math.min(Math.floor(to), tensors.length - 1) - first + 1;
  const stride = Math.max(Math.ceil((14 * count) / height), 1),
    tickvals = range(Math.ceil(count / stride)).map((i) => first + i * stride);
  return { tickvals, ticktext: tickvals.map((row) => plain(shorten(rowName(tensors[row])))) };
}

// Measured here, since Plotly would find its margin by drawing the heatmap again and again.
function namesWidth(tensors) {
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  return tensors.reduce((widest, tensor) => Math.max(widest, pen.measureText(shorten(rowName(tensor))).width), 0);
}

// A line along each row of a layer, over the steps at which a spec changed one of its tensors.
function interventionTrace(run, tensors, width, pooled, rowHeight) {
  const columns = new Map(),
    x = [],
    y = [];
  for (const tensor of run.tensors.filter((each) => each.action)) {
    if (!columns.has(tensor.layer)) columns.set(tensor.layer, new Set());
    for (const field of ["size", "nonfinite"]) {
      envelope(run.main, field, tensor)?.high.forEach(
        (value, bin) => Number.isNaN(value) || columns.get(tensor.layer).add(Math.floor(bin / pooled)),
      );
    }
  }
  const edge = (column) => Math.min(column * width, run.steps) - 0.5;
  tensors.forEach((tensor, row) => {
    const changed = columns.get(tensor.layer) ?? new Set();
    for (const first of changed) {
      if (changed.has(first - 1)) continue;
      let end = first;
      while (changed.has(end)) end++;
      // Thin rows have no room for a line, so there it only ticks where the change begins.
      x.push(edge(first), rowHeight < 6 ? edge(first + 2) : edge(end), null);
      y.push(row + 0.36, row + 0.36, null);
    }
  });
  return { x, y, mode: "lines", line: { color: CHANGED, width: 3 }, name: "intervention", hoverinfo: "skip" };
}

async function drawHeatmap(node, run, panel, tensors, { isLog, height, onSelect }) {
  const pooled = Math.ceil(run.main.bins / MOST_COLUMNS),
    width = pooled * run.main.width;
  const cells = tensors.map((tensor) => rowCells(run, panel.field, tensor, pooled));
  const x = range(cells[0].length + 1).map((column) => Math.min(column * width, run.steps) - 0.5);
  const shared = {
    type: "heatmap",
    x,
    y: range(tensors.length + 1).map((row) => row - 0.5),
    ygap: tensors.length <= 40 ? 1 : 0,
  };
  const z = cells.map((row) =>
    row.map((cell) => (!(cell?.value >= 0) ? null : !isLog ? cell.value : cell.value ? Math.log10(cell.value) : null)),
  );
  const traces = [
    {
      ...shared,
      z,
      ...colourAxis(
        z.flat().filter((value) => value !== null),
        panel,
        isLog,
      ),
      hoverinfo: "none",
    },
  ];
  const overlays = [
    ["zero", ZERO, (cell) => isLog && cell?.value === 0],
    ["not finite", NONFINITE, (cell) => cell?.nonfinite],
  ];
  for (const [name, colour, test] of overlays.filter(([, , test]) => cells.some((row) => row.some(test)))) {
    const marks = cells.map((row) => row.map((cell) => (test(cell) ? 1 : null)));
    traces.push({
      ...shared,
      name,
      z: marks,
      colorscale: [
        [0, colour],
        [1, colour],
      ],
      showscale: false,
      hoverinfo: "skip",
    });
  }
  traces.push(interventionTrace(run, tensors, width, pooled, height / tensors.length));

  // One cell among tens of thousands is easy to miss, so the largest spikes and the first non-finite cell get a mark.
  const notable = (cell) => cell?.nonfinite || cell?.jump >= SPIKE;
  const records = cells.flatMap((row, y) => [...new Set(row.filter(notable))].map((cell) => ({ ...cell, y })));
  const spikes = panel.isShare
    ? []
    : records.filter((cell) => cell.jump >= SPIKE && cell.value).sort((a, b) => b.jump - a.jump);
  const broken = records.filter((cell) => cell.nonfinite).sort((a, b) => a.column - b.column);
  const origin = broken.find((cell) => tensors[cell.y].id === run.first_nonfinite.id);
  const cross = { symbol: "x", size: 11, color: NONFINITE, line: { color: "white", width: 1 } };
  const points = (name, chosen, marker) => ({
    name,
    marker,
    mode: "markers",
    hoverinfo: "skip",
    cliponaxis: false,
    x: chosen.map((cell) => (x[cell.column] + x[cell.column + 1]) / 2),
    y: chosen.map((cell) => cell.y),
  });
  traces.push(
    points("spike", spikes.slice(0, MOST_RINGS), {
      size: 11,
      color: "#ffffff00",
      line: { color: "white", width: 1.5 },
    }),
    points("first not finite", origin ? [origin] : [], cross),
  );

  await draw(node, traces, {
    height: height + 62,
    margin: { l: namesWidth(tensors) + 14, r: 66, t: 22, b: 40 },
    xaxis: { ...stepAxis(run.steps), range: [-0.5, run.steps - 0.5], showgrid: false },
    yaxis: { range: [tensors.length - 0.5, -0.5], showgrid: false, ...rowTicks(tensors, 0, tensors.length, height) },
  });
  node.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => /^yaxis\.(auto)?range/.test(key))) return;
    const { tickvals, ticktext } = rowTicks(tensors, node.layout.yaxis.range[1], node.layout.yaxis.range[0], height);
    Plotly.relayout(node, { "yaxis.tickvals": tickvals, "yaxis.ticktext": ticktext });
  });
  node.on("plotly_click", ({ points: [point] }) => onSelect(tensors[point.pointIndex[0]]));
  node.on(
    "plotly_hover",
    ({
      points: [
        {
          pointIndex: [row, column],
        },
      ],
      event,
    }) => {
      showTip(
        event,
        `${rowName(tensors[row])} · ${tensors[row].module}\n${cellText(cells[row][column], panel, width, run.steps)}`,
      );
    },
  );
  node.on("plotly_unhover", () => (byId("tip").hidden = true));
}

function showTip(event, words) {
  const tip = Object.assign(byId("tip"), { textContent: words, hidden: false });
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${event.clientY - tip.offsetHeight - 10}px`;
}
