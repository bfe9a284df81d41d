// The selected layer: a tab for each of its tensors, with curves and histograms.

const KINDS = ["output", "input", "grad_output", "grad_input", "param_grad", "update", "param", "label"];
let shownTab;

// Opens at `wanted`; or else at the same tab as before, so that layers can be compared.
function drawLayer(run, layer, wanted) {
  const tensors = run.tensors
    .filter((tensor) => tensor.layer === layer)
    .sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
  const label = (tensor) => rowName({ ...tensor, name: `${tensor.kind} ${tensor.slot}`.trim() });
  const shown = wanted ?? tensors.find((tensor) => label(tensor) === shownTab) ?? tensors[0];
  shownTab = label(shown);
  byId("tabs").replaceChildren(
    ...tensors.map((tensor) => {
      const tab = element("button", tensor.nonfinite ? "error" : "", label(tensor));
      return Object.assign(tab, { ariaPressed: tensor === shown, onclick: () => drawLayer(run, layer, tensor) });
    }),
  );
  return drawTensor(run, shown);
}

function drawTensor(run, tensor) {
  clear(byId("tensor"));
  const facts = element("span", "muted", `${tensor.module} · ${stepsText(...tensor.steps)}`);
  const bar = element("div", "bar", element("h3", "", `${tensor.kind} of ${rowName(tensor)}`), facts),
    grid = element("div", "grid");
  if (tensor.nonfinite) bar.append(element("span", "badge error", `not finite from step ${tensor.nonfinite[0]}`));
  byId("tensor").append(bar, grid);
  const histograms = histogramChart(run, tensor),
    charts = [...curveCharts(run, tensor), histograms].filter(Boolean);
  for (const chart of charts) {
    chart.node = element("div", "");
    grid.append(element("div", "", element("span", "legend", ...[chart.title].flat()), chart.node));
  }
  if (!histograms) {
    const place = `target: ${JSON.stringify(tensor.target)}${tensor.op && `, op: ${tensor.op}`}`;
    const spec = `{${place}, kind: ${tensor.kind}, action: log, stats: [hist]}`;
    grid.append(element("div", "empty", "For histograms, add this spec:", element("pre", "", spec)));
  }
  return Promise.all(charts.map(({ node, traces, layout }) => draw(node, traces, { height: 250, ...layout })));
}

// The bins that hold a value. Where a bin holds several, the line runs through the middle of their band.
function binnedCurve(run, grid, field, tensor) {
  const found = envelope(grid, field, tensor);
  if (!found) return null;
  const bins = range(found.low.length).filter((bin) => !Number.isNaN(found.low[bin]));
  const step = bins.map((bin) =>
    Math.round(
      (Math.max(bin * grid.width, tensor.steps[0]) + Math.min((bin + 1) * grid.width - 1, tensor.steps[1])) / 2,
    ),
  );
  const low = bins.map((bin) => found.low[bin]),
    high = bins.map((bin) => found.high[bin]);
  if (low.every((value, i) => value === high[i])) return { step, value: low };
  return {
    step,
    low,
    high,
    value: low.map((value, i) => (value > 0 ? Math.sqrt(value * high[i]) : (value + high[i]) / 2)),
  };
}

function curveCharts(run, tensor) {
  const lines = (grid, field, colour, name = field) => {
    const curve = binnedCurve(run, grid, field, tensor);
    return curve ? lineTraces(curve, colour, name) : [];
  };
  const chart = (title, traces, yaxis) =>
    traces.length && { title, traces, layout: { xaxis: stepAxis(run.steps), yaxis, ...TOP_AXIS } };
  const sizeName = ["input", "output"].includes(tensor.kind) ? "root mean square" : "norm";
  const size = lines(run.main, "size", COLOURS[0], sizeName),
    ratio = lines(run.main, "ratio", COLOURS[2]);
  if (tensor.nonfinite)
    size.push(
      nonfiniteTrace([tensor.nonfinite[0], ...binnedCurve(run, run.main, "nonfinite", tensor).step.slice(1)], ""),
    );
  const spread = [
    ["max", COLOURS[8]],
    ["min", COLOURS[8]],
    ["std", COLOURS[1]],
    ["mean", COLOURS[0]],
  ];
  const saturated = /tanh|sigmoid/i.test(tensor.op || tensor.module) ? "saturated" : "beyond ±0.97";
  const shares = [
    ["dead_frac", COLOURS[5], "dead units"],
    ["saturated_frac", COLOURS[3], saturated],
  ].filter(([field]) => envelope(run.main, field, tensor));
  const keyed = (entries) => entries.map(([field, colour, name]) => legendEntry("●", colour, name ?? field));
  return [
    chart(sizeName, size, valueAxis(size)),
    chart(
      keyed([spread[3], spread[2], ["min and max", COLOURS[8]]]),
      spread.flatMap((each) => lines(run.detail, ...each)),
      {},
    ),
    chart("update ratio", ratio, valueAxis(ratio)),
    chart(
      keyed(shares),
      shares.flatMap((each) => lines(run.main, ...each)),
      { range: [-0.03, 1.03], tickformat: ".0%" },
    ),
  ];
}

// One ridge for each stored step, the latest in front. Heights are square roots, or a ReLU's zeros would hide the rest.
function histogramChart(run, tensor) {
  const {
    heads: [ids, steps, lows, highs],
    shares,
  } = run.histograms;
  const rows = range(ids.length).filter((row) => ids[row] === tensor.id);
  if (!rows.length) return null;
  const rise = Math.max(rows.length / 3, 1.5);
  const traces = rows.map((row, index) => {
    const peak = Math.max(...shares[row]),
      width = (highs[row] - lows[row]) / shares[row].length,
      late = (index + 1) / rows.length;
    const middles = Array.from(shares[row], (_, bin) => lows[row] + (bin + 0.5) * width);
    const heights = Array.from(shares[row], (share) => rise * Math.sqrt(share / peak) - index);
    return {
      x: [lows[row], ...middles, highs[row]],
      y: [-index, ...heights, -index],
      name: `step ${steps[row]}`,
      text: ["", ...Array.from(shares[row], (share) => `${+(100 * share).toPrecision(2)}%`), ""],
      hoverinfo: "x+text+name",
      hoveron: "points",
      mode: "lines",
      fill: "toself",
      fillcolor: `hsl(222, 72%, ${90 - 28 * late}%)`,
      line: { width: 1, color: "#1d3f91" },
    };
  });
  const stride = Math.ceil(rows.length / 5),
    ticks = range(rows.length).filter((index) => (rows.length - 1 - index) % stride === 0);
  const yaxis = { tickvals: ticks.map((index) => -index), ticktext: ticks.map((index) => `${steps[rows[index]]}`) };
  const xaxis = { title: { text: "value", standoff: 4 }, exponentformat: "e" };
  return { title: "histogram, by step", traces, layout: { xaxis, yaxis } };
}
