// One lane for each worker, by time, beside its figures.

const LANE_HEIGHT = 20;
const SHAPES = {
  death: "M-6-4l2-2 4 4 4-4 2 2-4 4 4 4-2 2-4-4-4 4-2-2 4-4z",
  benching: "M-6-5h12l-6 11z",
  rejoin: "M-6 5h12l-6-11z",
  checkpoint: "M0-5l5 5-5 5-5-5z",
};
const MARKS = {
  worker_died: "death",
  node_lost: "death",
  worker_benched: "benching",
  node_excluded: "benching",
  checkpoint: "checkpoint",
};

// The job's runs, each from its start to the last that is known of it. The time between two runs
// is left out.
function findRuns(history, now) {
  const moments = [...history.shifts, ...history.events].sort((a, b) => a.time - b.time);
  const runs = [];
  for (const moment of moments) {
    if (runs.length === 0 || (moment.state && moment.worker === null))
      runs.push({ begin: moment.time });
    runs.at(-1).end = moment.time;
  }
  if (now !== null && runs.length > 0) runs.at(-1).end = Math.max(runs.at(-1).end, now);
  let before = 0;
  for (const run of runs) {
    run.before = before;
    before += run.end - run.begin;
  }
  return { runs, length: Math.max(before, 1e-3) };
}

function makeScale(history, now) {
  const { runs, length } = findRuns(history, now);
  const runAt = (time) => runs.findLast((run) => run.begin <= time) ?? runs[0];
  return {
    runs,
    runAt,
    share: (time) => (runAt(time).before + time - runAt(time).begin) / length,
    timeAt(share) {
      const run = runs.findLast((each) => each.before <= share * length);
      return run.begin + share * length - run.before;
    },
  };
}

function drawMark(scale, kind, time, text) {
  return svg("svg", { x: percent(scale.share(time), 3), y: LANE_HEIGHT / 2, width: 1, height: 1 },
    svg("path", { class: `mark ${kind}`, d: SHAPES[kind] }, svg("title", {}, `${clock(time)} ${text}`)));
}

function drawTrack(scale, shifts, events) {
  const spells = [];
  const marks = events.map((event) => drawMark(scale, MARKS[event.kind], event.time, event.text));
  let trainedIn = null;
  shifts.forEach((shift, index) => {
    const run = scale.runAt(shift.time);
    const end = Math.min(shifts[index + 1]?.time ?? Infinity, run.end);
    const [from, to] = [scale.share(shift.time), scale.share(Math.max(end, shift.time))];
    spells.push(svg("rect",
      { class: shift.state, x: percent(from, 3), width: percent(to - from, 3), y: 4, height: 12 },
      svg("title", {}, `${shift.state} from ${clock(shift.time)}, for ${duration(end - shift.time)}`)));
    if (shift.state !== "training") return;
    if (trainedIn === run && shifts[index - 1].state !== "training")
      marks.push(drawMark(scale, "rejoin", shift.time, `${shift.worker} trains again`));
    trainedIn = run;
  });
  return html("td", { class: "track" }, svg("svg", { height: LANE_HEIGHT }, spells, marks));
}

function drawAxis(scale) {
  const anchors = ["start", "middle", "end"];
  return html("th", { class: "track" }, svg("svg", { height: 14 }, anchors.map((anchor, index) =>
    svg("text", { x: percent(index / 2), y: 11, "text-anchor": anchor }, clock(scale.timeAt(index / 2))))));
}

function describeWorker(worker) {
  if (!worker) return [html("td", { class: "word", colspan: 7 }, "gone")];
  const cells = [
    worker.slots, duration(worker.computing_seconds), duration(worker.waiting_seconds),
    percent(worker.busy), duration(worker.heartbeat_seconds), worker.restarts,
  ];
  return [html("td", { class: "word" }, worker.state), ...cells.map((cell) => html("td", {}, cell))];
}

function drawLanes(status, history, now) {
  const scale = makeScale(history, now);
  if (scale.runs.length === 0) return;
  const workers = new Map(status.nodes.flatMap((node) => node.workers).map((w) => [w.name, w]));
  const shifts = new Map([...workers.keys()].map((name) => [name, []]));
  for (const shift of history.shifts.filter((each) => each.worker !== null)) {
    if (!shifts.has(shift.worker)) shifts.set(shift.worker, []);
    shifts.get(shift.worker).push(shift);
  }
  const marked = history.events.filter((event) => MARKS[event.kind]);
  const concerns = (name) => (event) =>
    event.worker ? event.worker === name : event.node === name.slice(0, name.lastIndexOf("."));
  const titles = ["Slots", "Computing", "Waiting", "Busy now", "Heard", "Restarts"];
  show("lanes", html("table", {},
    html("tr", {}, html("th", {}), drawAxis(scale), html("th", { class: "word" }, "State"),
      titles.map((title) => html("th", {}, title))),
    [...shifts].map(([name, its]) =>
      html("tr", { "data-worker": name, class: status.bottleneck?.name === name ? "culprit" : "" },
        html("td", {}, name), drawTrack(scale, its, marked.filter(concerns(name))),
        describeWorker(workers.get(name)))),
    html("tr", {}, html("th", {}, "Checkpoints"),
      drawTrack(scale, [], marked.filter((event) => event.kind === "checkpoint")))));
}

function drawLegend() {
  const entry = (name, shape) => html("span", {}, svg("svg", { viewBox: "-6 -6 12 12" }, shape), name);
  show("legend",
    ["starting", "training", "following", "dead"].map((state) =>
      entry(state, svg("rect", { class: state, x: -6, y: -6, width: 12, height: 12 }))),
    Object.entries(SHAPES).map(([kind, d]) => entry(kind, svg("path", { class: `mark ${kind}`, d }))));
}

