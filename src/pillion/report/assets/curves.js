// The charts: one for each metric, with every run that has it, and the marks of what happened on the way.

const view = { zoom: null, log: false, smoothing: 0, hiddenMarks: new Set() };

// Shapes are SVG paths around their centre. A mark with a line crosses the chart; the others stand on its floor.
const MARKS = {
  kill: { label: "Kill", colour: "bad", line: true, shape: "M-3.5-3.5l7 7m0-7l-7 7" },
  resume: { label: "Resume", colour: "good", line: true, filled: true, shape: "M-3-4l7 4l-7 4z" },
  rollback: { label: "Rollback", colour: "undo", line: true, filled: true, shape: "M3-4l-7 4l7 4z" },
  skip: { label: "Skip", colour: "warn", filled: true, shape: "M0-3.5l3.5 6.5h-7z" },
  checkpoint: { label: "Checkpoint", colour: "faint", shape: "M0-1v6" },
  gap: { label: "NaN or inf", colour: "bad", filled: true, shape: "M0-4l4 4l-4 4l-4-4z" },
};

/** `from` is the other end of the steps that a kill or a rollback cost. */
function marksOf(run) {
  const marks = Object.entries(run.marks).flatMap(([kind, steps]) => steps.map((step) => ({ kind, step })));
  run.history.forEach((attempt, index) => {
    const next = run.history[index + 1];
    if (["killed", "failed", "diverged"].includes(attempt.status)) {
      const text = `Attempt ${attempt.number} ${attempt.status}`;
      marks.push({ kind: "kill", step: attempt.last_step, from: next?.first_step, text });
    }
    if (index && attempt.last_step > attempt.first_step) marks.push({ kind: "resume", step: attempt.first_step });
  });
  for (const { step, to_step } of run.rollbacks) {
    marks.push({ kind: "rollback", step, from: to_step, text: `Rollback to step ${count(to_step)}` });
  }
  return marks;
}

function drawShape(context, kind, x, y, scale, paint) {
  const shape = new Path2D(MARKS[kind].shape);
  context.save();
  context.translate(x, y);
  context.scale(scale, scale);
  Object.assign(context, { fillStyle: paint, strokeStyle: paint, lineWidth: 1.7, lineCap: "round" });
  context.setLineDash([]);
  if (MARKS[kind].filled) context.fill(shape);
  else context.stroke(shape);
  context.restore();
}

/** An average that looks both ways, so that it does not lag. The window is a share of the steps in view. */
function smoothed({ x, y }, window) {
  const pass = (order) => {
    const sums = [];
    let [sum, weight, previous] = [0, 0, null];
    for (const at of order) {
      const decay = previous === null ? 0 : Math.exp(-Math.abs(x[at] - x[previous]) / window);
      [sum, weight, previous] = [sum * decay + y[at], weight * decay + 1, at];
      sums[at] = [sum, weight];
    }
    return sums;
  };
  const [forwards, backwards] = [pass(x.keys()), pass([...x.keys()].reverse())];
  return { x, y: y.map((own, at) => (forwards[at][0] + backwards[at][0] - own) / (forwards[at][1] + backwards[at][1] - 1)) };
}

/** As uPlot takes it: rising steps, and null where the line breaks. */
function columns({ x, y }, gaps, log) {
  const points = x.map((step, at) => [step, log && y[at] <= 0 ? null : y[at]]);
  points.push(...gaps.map(([first]) => [first, null]));
  points.sort((one, other) => one[0] - other[0]);
  for (let at = 1; at < points.length; at++) points[at][0] = Math.max(points[at][0], points[at - 1][0] + 1e-6);
  return [points.map((point) => point[0]), points.map((point) => point[1])];
}

function nearest(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}

function stepRange(runs) {
  if (view.zoom) return view.zoom;
  const shown = runs.filter((run) => run.shown);
  return [0, Math.max(1, ...shown.flatMap((run) => [run.step, ...run.history.map((each) => each.last_step)]))];
}

/** What a curve and a histogram share: the step axis, zoom, the cursor, and drawing only while on screen. */
class Chart {
  constructor(name, runs, onZoom) {
    Object.assign(this, { name, runs, onZoom, plot: null, stale: true, onScreen: false });
    this.holder = el("div.plot");
    this.figures = el("span");
    const title = Object.assign(el("h3", name), { title: printable(name) });
    this.card = el("div.card", el("div.head", title, this.figures), this.holder);
    const onChange = (entries) => {
      this.onScreen = entries.at(-1).isIntersecting;
      if (this.onScreen && this.stale) this.draw();
    };
    new IntersectionObserver(onChange, { rootMargin: "600px" }).observe(this.card);
    new ResizeObserver(() => this.holder.clientWidth && this.plot?.setSize(this.size())).observe(this.holder);
  }

  size() {
    return { width: this.holder.clientWidth, height: this.holder.clientHeight };
  }

  refresh() {
    this.stale = true;
    if (this.onScreen) this.draw();
  }

  mount(data, series, yScale, hooks) {
    const axis = {
      stroke: colour("faint"),
      font: `11px ${getComputedStyle(document.body).fontFamily}`,
      grid: { stroke: colour("grid"), width: 1 },
      ticks: { show: false },
      values: (_, values) => ticks(values),
    };
    const whole = [...Array(13).keys()].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));
    const options = {
      ...this.size(),
      padding: [14, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, sync: { key: "step" }, drag: { setScale: false, dist: 4 } },
      scales: { x: { time: false, range: () => stepRange(this.runs) }, y: yScale },
      axes: [
        { ...axis, size: 28, space: 70, incrs: whole },
        { ...axis, space: 34, size: (_, labels) => 16 + 6.5 * Math.max(5, ...(labels ?? []).map((each) => each.length)) },
      ],
      series: [{}, ...series],
      hooks: { ...hooks, setCursor: [(plot) => this.hover(plot)], setSelect: [(plot) => this.select(plot)] },
    };
    this.plot?.destroy();
    this.plot = new uPlot(options, data, this.holder);
    this.plot.over.addEventListener("dblclick", () => this.onZoom(null));
    this.plot.over.addEventListener("mouseleave", hideTooltip);
    this.stale = false;
  }

  select(plot) {
    const { left, width } = plot.select;
    const [first, last] = [left, left + width].map((at) => plot.posToVal(at, "x"));
    if (width > 0) this.onZoom([Math.floor(first), Math.ceil(last)]);
  }

  hover(plot) {
    const { left, top } = plot.cursor;
    if (left < 0 || !plot.over.matches(":hover")) return;
    const box = plot.over.getBoundingClientRect();
    const step = plot.posToVal(left, "x");
    showTooltip(box.left + left, box.top + top, this.describe(step, plot.posToVal(left + 5, "x") - step));
  }
}

class Curves extends Chart {
  draw() {
    this.lines = this.runs.filter((run) => run.shown && run.curves.has(this.name)).map((run) => ({ run, curve: run.curves.get(this.name) }));
    const log = view.log && this.lines.some(({ curve }) => curve.y.some((value) => value > 0));
    const [first, last] = stepRange(this.runs);
    const window = (last - first) * 0.05 * view.smoothing ** 2;
    const [under, over] = [[], []];
    for (const line of this.lines) {
      const { run, curve } = line;
      const paint = colour(run.colour);
      const sparse = curve.x.filter((step) => step >= first && step <= last).length <= 40;
      const points = { show: sparse, size: 5, fill: paint, stroke: paint, width: 0 };
      const raw = columns(curve, curve.gaps, log);
      line.trend = window && curve.x.length > 2 ? smoothed(curve.means ?? curve, window) : curve.means;
      if (line.trend) {
        under.push([raw, { stroke: `${paint}50`, width: 1, points: { show: false } }]);
        const breaks = curve.gaps.filter((gap) => gap[2] > 1);
        over.push([columns(line.trend, breaks, log), { stroke: paint, width: 1.7, points: { show: false } }]);
      } else {
        over.push([raw, { stroke: paint, width: sparse ? 1.7 : 1.2, points }]);
      }
    }
    const layers = [...under, ...over].filter(([[steps]]) => steps.length);
    const data = layers.length ? uPlot.join(layers.map(([table]) => table)) : [[first, last]];
    const hooks = { drawAxes: [(plot) => this.drawMarks(plot, false)], draw: [(plot) => this.drawMarks(plot, true)] };
    this.mount(data, layers.map(([, series]) => series), { distr: log ? 3 : 1, range: (_, low, high) => padded(low, high, log) }, hooks);
    if (log) {
      Object.assign(this.plot.axes[1], { splits: (plot) => logTicks(plot.scales.y), filter: (_, values) => values });
    }
    const latest = this.lines.slice(0, 4).map(({ run, curve }) => styled(el("span", number(curve.value)), { color: `var(--${run.colour})`, marginLeft: "10px" }));
    this.figures.replaceChildren(...latest);
  }

  marks() {
    return this.lines
      .flatMap(({ run, curve }) => {
        const gaps = curve.gaps.map(([step, from, times, value]) => ({ kind: "gap", step, from, text: times > 1 ? `${count(times)} non-finite values` : value.replace("nan", "NaN") }));
        return [...run.events, ...gaps].map((mark) => ({ ...mark, run }));
      })
      .filter((mark) => !view.hiddenMarks.has(mark.kind));
  }

  /** Bands and lines go behind the curves, and shapes in front. */
  drawMarks(plot, inFront) {
    const { ctx: context, bbox: box } = plot;
    const scale = devicePixelRatio;
    const paints = Object.fromEntries(Object.entries(MARKS).map(([kind, each]) => [kind, colour(each.colour)]));
    const place = (step) => Math.min(Math.max(plot.valToPos(step, "x", true), box.left), box.left + box.width);
    const inView = (step) => step >= plot.scales.x.min && step <= plot.scales.x.max;
    context.save();
    for (const { kind, step, from } of this.marks()) {
      const x = place(step);
      if (inFront) {
        const y = MARKS[kind].line ? box.top - 6 * scale : kind === "gap" ? box.top + 5 * scale : box.top + box.height - 4 * scale;
        if (inView(step)) drawShape(context, kind, x, y, scale, paints[kind]);
        continue;
      }
      context.fillStyle = `${paints[kind]}1c`;
      if (from != null) context.fillRect(x, box.top, place(from) - x, box.height);
      context.fillStyle = `${paints[kind]}66`;
      if (MARKS[kind].line && inView(step)) context.fillRect(Math.round(x), box.top, scale, box.height);
    }
    context.restore();
  }

  describe(step, reach) {
    const rows = [];
    const who = (run) => (this.runs.length > 1 ? el("span.faint", ` · ${run.name}`) : null);
    for (const { run, curve, trend } of this.lines.filter(({ curve }) => curve.x.length).slice(0, 12)) {
      const at = nearest(curve.x, step);
      const smooth = trend && `, ${view.smoothing ? "smoothed" : "mean"} ${number(trend.y[nearest(trend.x, step)])}`;
      rows.push(el("div", dot(run.colour), el("b", number(curve.y[at], 6)), el("span.faint", `step ${count(curve.x[at])}`, smooth), who(run)));
    }
    for (const mark of this.marks().filter((mark) => Math.abs(mark.step - step) <= reach).slice(0, 6)) {
      const { label, colour } = MARKS[mark.kind];
      rows.push(el(`div.${colour}`, `${mark.text ?? label} at step ${count(mark.step)}`, who(mark.run)));
    }
    return rows;
  }
}

function padded(low, high, log) {
  if (low == null || !Number.isFinite(high - low)) return log ? [0.1, 10] : [0, 1];
  if (log) {
    const factor = high > low ? (high / low) ** 0.06 : 2;
    return [low / factor, high * factor];
  }
  const room = high - low > Math.abs(high) * 1e-12 ? (high - low) * 0.06 : Math.abs(high) * 0.1 || 1;
  return [low - room, high + room];
}

/** uPlot's own want a range of whole decades, which wastes most of a chart. */
function logTicks({ min, max }) {
  const [first, last] = [Math.floor(Math.log10(min)), Math.ceil(Math.log10(max))];
  const decades = Array.from({ length: last - first + 1 }, (_, at) => Number(`1e${first + at}`));
  const within = (factors) => decades.flatMap((decade) => factors.map((factor) => factor * decade)).filter((value) => value >= min && value <= max);
  const values = [[1], [1, 2, 5], [1, 1.5, 2, 3, 4, 5, 6, 8]].map(within).find((each) => each.length >= 3);
  if (!values) return [0.1, 0.5, 0.9].map((share) => min * (max / min) ** share);
  return values.filter((_, at) => at % Math.ceil(values.length / 7) === 0);
}
