// The page as a whole. A report has its data in it, and the dashboard asks for it again and again.

const POLL_MS = 2000;
const PATIENCE_MS = 10000;
const MOST_EVENTS = 200;

const view = { status: null, history: null, heardAt: null, silent: false };

function hasEnded(status) {
  return status.state !== "running" && status.state !== "waiting";
}

function drawHeader(status) {
  const of = status.total_steps ? ` of ${count(status.total_steps)}, in epoch ${status.epoch}` : "";
  const progress = status.total_steps || status.step ? `step ${count(status.step)}${of}` : "";
  const state = view.silent && !hasEnded(status) ? "no answer" : status.state;
  const bar = document.getElementById("bar");
  show("state", state).className = `pill ${state}`;
  show("progress", progress);
  show("age", `as of ${clock(view.heardAt)}`);
  bar.hidden = !status.total_steps;
  bar.value = status.step / (status.total_steps || 1);
  document.title = `Paceline: ${state}${progress && ", "}${progress}`;
}

function drawNotices(status) {
  const silence = "The job has ended, or its coordinator is down. `paceline status` says which.";
  const notices = [
    ["No answer", view.silent && !hasEnded(status) ? silence : null, "bad"],
    [status.state === "failed" ? "Failed" : "Why", status.reason, status.state === "failed" ? "bad" : ""],
    ["Bottleneck", status.bottleneck?.text, ""],
    [status.faults > 1 ? `First of ${status.faults} faults` : "Fault", status.first_fault, "bad"],
  ];
  show("notices", notices.filter(([, text]) => text).map(([title, text, kind]) =>
    html("div", { class: `notice ${kind}` }, html("b", {}, title), text)));
}

function drawFigures(status) {
  const mean = hasEnded(status) && status.seconds && status.step / status.seconds;
  const rate = status.samples_per_second || status.steps_per_second || mean || null;
  const figures = [
    ["Loss", number(status.loss)],
    ["Learning rate", number(status.lr)],
    ["Throughput", number(rate, 3), rate && (status.samples_per_second ? "samples/s" : "steps/s")],
    hasEnded(status) ? ["Time taken", duration(status.seconds)] : ["Time left", duration(status.seconds_left)],
    ["Goodput", percent(status.goodput, 1), status.lost_seconds >= 0.05 && `${duration(status.lost_seconds)} lost`],
    ["Last checkpoint", status.checkpoint ? `step ${count(status.checkpoint.step)}` : "none yet"],
  ];
  show("figures", figures.filter(() => status.total_steps || status.step).map(([title, value, note]) =>
    html("div", {}, html("dt", {}, title), html("dd", {}, value, note ? html("small", {}, note) : null))));
}

function describeEvent(event) {
  if (event.kind !== "fault") return event.text;
  const steps = `with ${count(event.lost_steps)} step${event.lost_steps === 1 ? "" : "s"} to do again`;
  const none = event.step ? "; no step was lost" : "";
  const cost = `${event.step ? "" : "at least "}${event.lost_seconds.toFixed(2)} s${event.lost_steps ? `, ${steps}` : none}`;
  return [["Cause", event.cause], ["Action", event.action], ["Cost", cost]].map(([title, text]) =>
    html("div", {}, html("b", {}, title), text));
}

function drawEvents(history) {
  const events = history.events.filter((event) => event.kind !== "checkpoint");
  show("events", events.slice(-MOST_EVENTS).reverse().map((event) =>
    html("tr", { "data-kind": event.kind }, html("td", {}, clock(event.time)),
      html("td", {}, `step ${count(event.step)}`), html("td", {}, describeEvent(event)))));
}

function draw() {
  const { status, history } = view;
  if (status === null) return;
  drawHeader(status);
  drawNotices(status);
  drawFigures(status);
  drawCharts(status, history);
  drawLanes(status, history, hasEnded(status) ? null : history.time);
  drawEvents(history);
}

async function ask(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function poll() {
  if (!document.hidden || view.status === null) {
    try {
      const [status, history] = await Promise.all([ask("status.json"), ask("history.json")]);
      Object.assign(view, { status, history, heardAt: Date.now() / 1000, silent: false });
    } catch {
      view.silent = true;
    }
    // Drawing again would drop what the reader is about to copy.
    if (getSelection().isCollapsed) requestAnimationFrame(draw);
  }
  setTimeout(poll, POLL_MS);
}

drawLegend();
addEventListener("resize", draw);
const included = document.getElementById("data").textContent;
if (included) {
  Object.assign(view, JSON.parse(included));
  view.heardAt = view.history.time;
  draw();
} else {
  poll();
}
