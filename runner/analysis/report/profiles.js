// For a sweep: activation scale and gradient norm from layer to layer, a line for each setting.

function drawProfiles({ runs, groups }, atEnd) {
  clear(byId("profiles"));
  const charts = PANELS.filter((panel) => panel.field === "size").flatMap((panel) => {
    const view = runs.map((run) => viewsOf(run, panel)[0]).find(Boolean);
    if (!view) return [];
    const node = element("div", "");
    const bar = element(
      "div",
      "bar",
      element("h3", "", panel.title),
      element("span", "muted", panel.unit),
      element("span", "push muted", view.name),
    );
    byId("profiles").append(element("div", "card", bar, node));
    return [
      { node, rows: runs.map((run) => viewsOf(run, panel).find((each) => each.name === view.name)?.tensors ?? []) },
    ];
  });
  byId("comparison").hidden = !charts.length;
  return Promise.all(
    charts.map(({ node, rows }) => {
      const names = [
        ...new Set(
          [...rows]
            .sort((a, b) => b.length - a.length)
            .flat()
            .map(rowName),
        ),
      ];
      const places = new Map(names.map((name, place) => [name, place]));
      const traces = groups.flatMap((label, group) => {
        const values = names.map(() => []); // over seeds
        runs.forEach(
          (run, index) =>
            run.group === group &&
            rows[index].forEach((tensor) => {
              const value = binnedCurve(run, run.main, "size", tensor)?.value.at(atEnd ? -1 : 0);
              if (value !== undefined) values[places.get(rowName(tensor))].push(value);
            }),
        );
        const step = range(names.length).filter((place) => values[place].length),
          over = (combine) => step.map((place) => combine(values[place]));
        const curve = { step, value: over((each) => each.reduce((a, b) => a + b) / each.length) };
        const band = { low: over((each) => Math.min(...each)), high: over((each) => Math.max(...each)) };
        return lineTraces({ ...curve, ...band }, COLOURS[group % COLOURS.length], plain(label));
      });
      for (const trace of traces)
        Object.assign(trace, { text: trace.x.map((place) => plain(names[place])), hoverinfo: "y+text+name" });
      const tickvals = range(names.length).filter((place) => place % Math.ceil(names.length / 16) === 0);
      const xaxis = {
        title: null,
        automargin: true,
        ticklabeloverflow: "allow",
        tickangle: -35,
        tickvals,
        ticktext: tickvals.map((place) => plain(shorten(names[place]))),
      };
      return draw(node, traces, {
        height: 290,
        margin: { l: 90, r: 10, t: 10, b: 40 },
        xaxis,
        yaxis: valueAxis(traces),
      });
    }),
  );
}
