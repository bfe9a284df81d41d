// The four heatmap cards: which tensors each can show, and what to record when the run has none.

const isBias = (tensor) => tensor.slot.includes("bias");
const ofKind = (kind) => [kind, (tensor) => tensor.kind === kind];
const ofParameters = (kind) => [
  [`${kind}: weights`, (tensor) => tensor.kind === kind && !isBias(tensor)],
  [`${kind}: biases`, (tensor) => tensor.kind === kind && isBias(tensor)],
];
const PANELS = [
  {
    title: "Activation scale",
    field: "size",
    unit: "root mean square",
    views: [ofKind("output"), ofKind("input")],
    spec: '{target: "**", leaf: true, kind: output, action: log}',
  },
  {
    title: "Gradient norm",
    field: "size",
    unit: "L2 norm",
    views: [...ofParameters("param_grad"), ofKind("grad_output"), ofKind("grad_input")],
    spec: '{target: "**", kind: param_grad, action: log}',
  },
  {
    title: "Dead units",
    field: "dead_frac",
    unit: "zero for the whole batch",
    isShare: true,
    views: ["output", "input", "grad_output", "grad_input", "param_grad", "param", "update"].map(ofKind),
    spec: '{target: "**", leaf: true, kind: output, action: log, stats: [dead_frac]}',
  },
  {
    title: "Update ratio",
    field: "ratio",
    unit: "update over parameter, in norm",
    views: ofParameters("update"),
    spec: '{target: "**", kind: update, action: log}',
  },
];

function rowName(tensor) {
  return (
    tensor.name +
    (tensor.action ? ` after ${tensor.action}` : "") +
    (tensor.phase === "train" ? "" : ` (${tensor.phase})`)
  );
}

const heightOf = (rows) => Math.max(Math.min(20 * rows, 560), 2 * Math.min(rows, 1000), 110);

// The choices of tensors for which the run has this panel's data.
function viewsOf(run, panel) {
  const has = (tensor) => envelope(run.main, panel.field, tensor) || (!panel.isShare && tensor.nonfinite);
  const views = panel.views.map(([name, test]) => {
    const tensors = run.tensors.filter((tensor) => test(tensor) && has(tensor));
    // The relu op inside a ReLU module would only repeat the module's row.
    const modules = new Set(tensors.filter((tensor) => !tensor.op).map((tensor) => tensor.target));
    const repeats = (tensor) =>
      tensor.op === tensor.module.toLowerCase() && !tensor.action && modules.has(tensor.target);
    return { name, tensors: tensors.filter((tensor) => !repeats(tensor) || tensor.id === run.first_nonfinite?.id) };
  });
  return views.filter((view) => view.tensors.length);
}

function drawHeatmaps(run, filter, onSelect) {
  clear(byId("heatmaps"));
  const allViews = PANELS.map((panel) => viewsOf(run, panel));
  const panels = PANELS.map((panel, index) => {
    const views = allViews[index],
      beside = allViews[index ^ 1][0]?.tensors ?? [];
    const node = element("div", ""),
      bar = element("div", "bar", element("h3", "", panel.title), element("span", "muted", panel.unit));
    byId("heatmaps").append(element("div", "card", bar, node));
    if (!views.length) return () => node.append(missing("The trace has no rows for this.", panel.spec));
    const show = () => {
      Plotly.purge(node);
      node.replaceChildren();
      const matches = (tensor) => rowName(tensor).toLowerCase().includes(filter.toLowerCase());
      const tensors = views[view.selectedIndex].tensors.filter(matches);
      if (!tensors.length) return node.append(element("div", "empty", "No layer matches the filter."));
      const level = Math.min(heightOf(beside.filter(matches).length), 64 * tensors.length); // with the card beside it
      const height = Math.max(heightOf(tensors.length), level);
      return drawHeatmap(node, run, panel, tensors, { isLog: scale.value === "log", height, onSelect });
    };
    const view = choice(
      "Tensor",
      views.map((each) => each.name),
      0,
      show,
    );
    const scale = choice("Scale", ["log", "linear"], panel.isShare ? 1 : 0, show);
    bar.append(element("span", "push muted", views.length > 1 ? view : views[0].name), scale);
    return show;
  });
  return Promise.all(panels.map((show) => show())); // once all cards are in, and have their widths
}
