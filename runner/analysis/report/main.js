// Load the data, draw the panels, and tie the controls to them.

function drawKey(run) {
  const width = run.main.width * Math.ceil(run.main.bins / MOST_COLUMNS),
    first = run.first_nonfinite;
  const origin = first && run.tensors.find((tensor) => tensor.id === first.id);
  byId("key").replaceChildren(
    element(
      "span",
      "",
      `Execution order runs down.${width > 1 ? ` A cell is the extreme of ${width} steps.` : ""} Drag to zoom.`,
    ),
    legendEntry(
      "■",
      NONFINITE,
      origin ? `not finite (first: ${origin.kind} of ${rowName(origin)}, step ${first.step})` : "not finite",
    ),
    legendEntry("■", ZERO, "exactly zero"),
    legendEntry("▬", CHANGED, "intervention"),
    legendEntry("○", INK, "spike or dip"),
  );
  const changed = run.tensors.filter((tensor) => tensor.action);
  const items = changed.map((tensor) =>
    element("li", "", `${tensor.action} on ${tensor.kind} of ${tensor.name}, ${stepsText(...tensor.steps)}`),
  );
  const list = element(
    "details",
    "card",
    element("summary", "", `Interventions (${items.length})`),
    element("ul", "scroll", ...items),
  );
  list.open = items.length <= 6;
  byId("interventions").replaceChildren(...(items.length ? [list] : []));
}

// A tensor of the layer that a finding names. It may name a parameter, or leave out the op.
function tensorOf(run, target) {
  const tests = [
    (tensor) => run.layers[tensor.layer] === target,
    (tensor) => tensor.name === target,
    (tensor) => tensor.target === target && !tensor.op,
  ];
  const found = tests.map((test) => run.tensors.filter(test)).find((tensors) => tensors.length) ?? [];
  return (
    found.find((tensor) => tensor.nonfinite && tensor.id === run.first_nonfinite.id) ??
    found.find((tensor) => tensor.kind === "output") ??
    found[0]
  );
}

async function main() {
  const data = await unpack(JSON.parse(new TextDecoder().decode(await inflate(byId("data").textContent))));
  await drawMetrics(data);
  byId("layers").hidden = byId("selection").hidden = !data.runs.length;
  if (!data.runs.length) return;

  if (data.groups) {
    byId("moment").onchange = () => drawProfiles(data, byId("moment").value === "at the end");
    await drawProfiles(data, true);
  }

  const current = () => data.runs[byId("run").selectedIndex];
  const showHeatmaps = () => drawHeatmaps(current(), byId("filter").value, select);
  async function select(tensor) {
    byId("layer").selectedIndex = tensor.layer;
    byId("tip").hidden = true;
    await drawLayer(current(), tensor.layer, tensor);
    byId("selection").scrollIntoView({ behavior: "smooth" });
  }
  async function showRun(target) {
    const run = current();
    drawKey(run);
    byId("layer").replaceChildren(...run.layers.map((name) => new Option(name)));
    const tensor = tensorOf(run, target);
    byId("layer").selectedIndex = tensor?.layer ?? 0;
    byId("selection").hidden = byId("key").hidden = byId("filter").hidden = !run.layers.length;
    await showHeatmaps();
    if (run.layers.length) await drawLayer(run, tensor?.layer ?? 0, tensor);
  }

  byId("run").append(...data.runs.map((run) => new Option(run.label ?? run.name)));
  byId("run").hidden = !data.groups;
  byId("run").onchange = () => showRun(byId("layer").selectedOptions[0]?.text);
  byId("layer").onchange = () => drawLayer(current(), byId("layer").selectedIndex);
  let typing;
  byId("filter").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(showHeatmaps, 250);
  };
  const buttons = [...document.querySelectorAll("button[data-target]")];
  for (const button of buttons) {
    const index = data.groups ? data.runs.findIndex((run) => run.name === button.dataset.job) : 0;
    const tensor = index < 0 ? undefined : tensorOf(data.runs[index], button.dataset.target);
    button.disabled = !tensor;
    button.onclick = async () => {
      if (index !== byId("run").selectedIndex) {
        byId("run").selectedIndex = index;
        await showRun();
      }
      await select(tensor);
    };
  }
  const suspect = buttons.find((button) => !button.disabled)?.dataset;
  byId("run").selectedIndex = Math.max(
    data.runs.findIndex((run) => run.name === suspect?.job),
    0,
  );
  await showRun(suspect?.target);
}

main().then(() => (document.body.dataset.ready = "true"));
