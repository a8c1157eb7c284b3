// One chart for each curve, by step, with a line at each fault.

const CHART = { height: 150, top: 8, bottom: 20, left: 52, right: 8 };

function extent(values, fromZero) {
  const low = Math.min(...values, fromZero ? 0 : Infinity);
  const high = Math.max(...values);
  const flat = high - low <= Math.abs(high) * 1e-6;
  const margin = flat ? Math.abs(high) / 2 || 1 : high / 20 - low / 20;
  return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
}

function short(value) {
  const size = Math.abs(value);
  if (size < 1e4 || size >= 1e9) return number(value, 5);
  return size < 1e6 ? `${number(value / 1e3)}k` : `${number(value / 1e6)}M`;
}

function drawChart({ curve, fromZero, plot, readout }, lastStep, faults) {
  const right = plot.clientWidth - CHART.right;
  const bottom = CHART.height - CHART.bottom;
  const [low, high] = extent(curve.values, fromZero);
  const x = (step) => CHART.left + ((right - CHART.left) * step) / lastStep;
  const y = (value) => bottom - (bottom - CHART.top) * ((value - low) / (high - low) || 0);
  const points = curve.steps.map((step, index) => [x(step), y(curve.values[index])]);
  const dot = svg("circle", { class: "dot", r: 3 });
  const pick = (index) => {
    fill(dot, { cx: points[index][0], cy: points[index][1] }, []);
    readout.textContent = `${number(curve.values[index])} at step ${count(curve.steps[index])}`;
  };
  fill(plot, {}, [
    ticks(low, high, 4).flatMap((value) => [
      svg("line", { class: "rule", x1: CHART.left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: CHART.left - 6, y: y(value) + 4, "text-anchor": "end" }, short(value)),
    ]),
    ticks(0, lastStep, (right - CHART.left) / 55, 1).map((step) =>
      svg("text", { x: x(step), y: CHART.height - 4, "text-anchor": "middle" }, short(step))),
    faults.filter((fault) => fault.step <= lastStep).map((fault) =>
      svg("line", { class: "fault", x1: x(fault.step), x2: x(fault.step), y1: CHART.top, y2: bottom },
        svg("title", {}, fault.cause))),
    svg("polyline", { class: "curve", points: points.join(" ") }),
    dot,
  ]);
  plot.onpointermove = (event) => {
    const at = event.clientX - plot.getBoundingClientRect().left;
    const distances = points.map(([across]) => Math.abs(across - at));
    pick(distances.indexOf(Math.min(...distances)));
  };
  plot.onpointerleave = () => pick(points.length - 1);
  plot.onpointerleave();
}

function drawCharts(status, history) {
  const curves = history.curves.filter((curve) => curve.steps.length > 0);
  const own = (name) => curves.find((curve) => !curve.logged && curve.name === name);
  const charts = [
    { title: "Loss", curve: own("loss") },
    { title: "Learning rate", curve: own("lr"), fromZero: true },
    own("samples_per_second")
      ? { title: "Samples/s", curve: own("samples_per_second"), fromZero: true }
      : { title: "Steps/s", curve: own("steps_per_second"), fromZero: true },
    ...curves.filter((curve) => curve.logged).map((curve) => ({ title: curve.name, curve })),
  ].filter((chart) => chart.curve);
  const lastStep = Math.max(1, ...charts.map(({ curve }) => curve.steps.at(-1)));
  const faults = history.events.filter((event) => event.kind === "fault").slice(-50);
  show("charts", charts.map((chart) => {
    chart.plot = svg("svg", { height: CHART.height, role: "img", "aria-label": chart.title });
    chart.readout = html("output", { "aria-live": "off" });
    return html("div", { class: "card" },
      html("div", { class: "heading" }, html("h2", {}, chart.title), chart.readout), chart.plot);
  }));
  for (const chart of charts) drawChart(chart, lastStep, faults);
}

