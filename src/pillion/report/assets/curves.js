// The charts: one for each metric, with every run that has it, and the marks of what happened on the way.

const MOST_DOTS = 25;
const MOST_LAST_VALUES = 4;
const MOST_READ_VALUES = 12;
const LOG_AXIS = { splits: (plot) => logTicks(plot.scales.y), filter: (_, values) => values };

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
  return {
    x,
    y: y.map((own, at) => (forwards[at][0] + backwards[at][0] - own) / (forwards[at][1] + backwards[at][1] - 1)),
  };
}

/** As uPlot takes it: rising steps, and null where the line breaks. */
function columns({ x, y }, gaps, log) {
  const points = x.map((step, at) => [step, log && y[at] <= 0 ? null : y[at]]);
  points.push(...gaps.map(([first]) => [first, null]));
  points.sort((one, other) => one[0] - other[0]);
  for (let at = 1; at < points.length; at++) points[at][0] = Math.max(points[at][0], points[at - 1][0] + 1e-6);
  return [points.map((point) => point[0]), points.map((point) => point[1])];
}

const spacing = (steps) => (steps.length > 2 ? (steps.at(-1) - steps[0]) / (steps.length - 1) : Infinity);

/** Many points to a pixel: a bar from the lowest to the highest, where a line would pile up into stripes. */
function envelope(plot, series, first, last) {
  const [steps, values, bars] = [plot.data[0], plot.data[series], new Map()];
  let previous = null;
  for (let at = first; at <= last; at++) {
    if (values[at] === null) previous = null;
    if (values[at] == null) continue;
    const [x, y] = [Math.round(plot.valToPos(steps[at], "x", true)), plot.valToPos(values[at], "y", true)];
    const [top, bottom] = bars.get(x) ?? [previous ?? y, previous ?? y];
    bars.set(x, [Math.min(top, y), Math.max(bottom, y)]);
    previous = y;
  }
  const fill = new Path2D();
  for (const [x, [top, bottom]] of bars) fill.rect(x - 0.75, top, 1.5, Math.max(bottom - top, 1));
  return { fill, stroke: null };
}

/** On the canvas, or null for a point that is out of view. */
function placeOf(plot, step, value) {
  const { x, y } = plot.scales;
  const isInView = step >= x.min && step <= x.max && value >= y.min && value <= y.max;
  return isInView ? [plot.valToPos(step, "x", true), plot.valToPos(value, "y", true)] : null;
}

class Curves extends Chart {
  draw() {
    this.lines = runs
      .filter((run) => run.shown && run.curves.has(this.name))
      .map((run) => ({ run, curve: run.curves.get(this.name) }));
    this.marks = this.lines
      .flatMap(({ run, curve }) => [...run.events, ...marksOfCurve(curve)].map((mark) => ({ ...mark, run })))
      .filter((mark) => !view.hiddenMarks.has(mark.kind));
    const log = view.log && this.lines.some(({ curve }) => curve.y.some((value) => value > 0));
    const [first, last] = stepRange();
    const window = (last - first) * 0.05 * view.smoothing ** 2;
    const [under, over] = [[], []];
    for (const line of this.lines) {
      const { run, curve } = line;
      const paint = colour(run.colour);
      const inView = curve.x.filter((step) => step >= first && step <= last).length;
      const points = inView <= MOST_DOTS ? { show: true, size: 5, fill: paint, width: 0 } : { show: false };
      const raw = columns(curve, curve.gaps, log);
      line.trend = window > spacing(curve.x) / 2 ? smoothed(curve.means ?? curve, window) : curve.means;
      if (line.trend) {
        const dense = inView > 3 * this.holder.clientWidth;
        under.push([
          raw,
          dense ? { fill: `${paint}48`, paths: envelope, points } : { stroke: `${paint}55`, width: 1, points },
        ]);
        const breaks = curve.gaps.filter((gap) => gap[2] > 1);
        over.push([
          columns(line.trend, breaks, log),
          { stroke: paint, width: 1.7, pxAlign: false, points: { show: false } },
        ]);
      } else {
        over.push([raw, { stroke: paint, width: inView < 500 ? 1.7 : 1, pxAlign: false, points }]);
      }
    }
    const layers = [...under, ...over].filter(([[steps]]) => steps.length);
    const data = layers.length ? uPlot.join(layers.map(([table]) => table)) : [[first, last]];
    const hooks = {
      drawAxes: [(plot) => this.drawMarks(plot, false)],
      draw: [(plot) => this.drawEnds(plot), (plot) => this.drawMarks(plot, true)],
    };
    this.mount(
      data,
      layers.map(([, series]) => series),
      { distr: log ? 3 : 1, range: (_, low, high) => padded(low, high, log) },
      hooks,
      log ? LOG_AXIS : {},
    );
    const total = (size) => this.lines.reduce((sum, { curve }) => sum + size(curve), 0);
    const logged = total((curve) => curve.count);
    const left = total((curve) => (curve.means ? curve.count - curve.x.length : 0));
    this.tellIfThinned(logged - left, logged, "point");
    this.figures.replaceChildren(el("span.faint", "last"), ...this.lastValues());
  }

  /** Of many runs, the lowest and the highest. */
  lastValues() {
    const rank = ({ curve }) => (curve.value === "NaN" ? Infinity : Number(curve.value));
    const ranked = [...this.lines].sort((one, other) => rank(one) - rank(other));
    const shown = ranked.length > MOST_LAST_VALUES ? [ranked[0], ranked.at(-1)] : this.lines;
    const digits = digitsFor(shown.map(({ curve }) => curve.value));
    const figures = shown.map(({ run, curve }) =>
      styled(el("b", number(curve.value, digits)), { color: `var(--${run.colour})` }),
    );
    return shown === this.lines ? figures : [figures[0], el("b.faint", "to"), figures[1]];
  }

  stops() {
    const steps = [...this.lines.flatMap(({ curve }) => curve.x), ...this.marks.map((mark) => mark.step)];
    return [...new Float64Array(new Set(steps)).sort()];
  }

  /** The value that ended a run would be a hairline at the chart's edge, and smoothing would flatten it. */
  drawEnds(plot) {
    plot.ctx.save(); // uPlot remembers which colour it set last
    for (const { run, curve } of this.lines) {
      const point = placeOf(plot, curve.x.at(-1), curve.y.at(-1));
      if (!point) continue;
      plot.ctx.fillStyle = colour(run.colour);
      plot.ctx.beginPath();
      plot.ctx.arc(...point, 3 * devicePixelRatio, 0, 2 * Math.PI);
      plot.ctx.fill();
    }
    plot.ctx.restore();
  }

  /** Bands and lines go behind the curves, and shapes in front. */
  drawMarks(plot, inFront) {
    const { ctx: context, bbox: box } = plot;
    const scale = devicePixelRatio;
    const paints = Object.fromEntries(Object.entries(MARKS).map(([kind, each]) => [kind, colour(each.colour)]));
    for (const { run } of this.lines) paints[run.colour] = colour(run.colour);
    const place = (step) => Math.min(Math.max(plot.valToPos(step, "x", true), box.left), box.left + box.width);
    const inView = (step) => step >= plot.scales.x.min && step <= plot.scales.x.max;
    context.save();
    const heights = { above: box.top - 6 * scale, top: box.top + 5 * scale, floor: box.top + box.height - 4 * scale };
    for (const { kind, step, from, value, run } of this.marks) {
      const x = place(step);
      const paint = runs.length > 1 && !MARKS[kind].ownColour ? paints[run.colour] : paints[kind];
      if (inFront) {
        const y = heights[MARKS[kind].place] ?? placeOf(plot, step, value)?.[1];
        if (inView(step) && y != null) drawShape(context, kind, x, y, scale, paint);
        continue;
      }
      context.fillStyle = `${paint}12`;
      if (from != null) context.fillRect(x, box.top, place(from) - x, box.height);
      context.fillStyle = `${paint}38`;
      if (MARKS[kind].place === "above" && inView(step)) context.fillRect(Math.round(x), box.top, scale, box.height);
    }
    context.restore();
  }

  describe(step, reach) {
    const found = this.lines.filter(({ curve }) => curve.x.length);
    const rows = found.slice(0, MOST_READ_VALUES).map(({ run, curve, trend }) => {
      const at = nearest(curve.x, step);
      const smooth = trend && number(trend.y[nearest(trend.x, step)], digitsFor(curve.y.slice(at, at + 3)));
      return el(
        "div",
        dot(run.colour),
        el("b", number(curve.y[at], 15)), // it came rounded to the digits that its curve needs
        el("span.faint", `step ${count(curve.x[at])}`, smooth && `, ${view.smoothing ? "smoothed" : "mean"} ${smooth}`),
        whose(run),
      );
    });
    if (found.length > rows.length) rows.push(el("div.faint", `and ${plural(found.length - rows.length, "more run")}`));
    return [...rows, ...describeMarks(this.marks, step, reach)];
  }
}

/** uPlot's own want a range of whole decades, which wastes most of a chart. */
function logTicks({ min, max }) {
  const [first, last] = [Math.floor(Math.log10(min)), Math.ceil(Math.log10(max))];
  const decades = Array.from({ length: last - first + 1 }, (_, at) => Number(`1e${first + at}`));
  const within = (factors) =>
    decades
      .flatMap((decade) => factors.map((factor) => factor * decade))
      .filter((value) => value >= min && value <= max);
  const values = [[1], [1, 2, 5], [1, 1.5, 2, 3, 4, 5, 6, 8]].map(within).find((each) => each.length >= 3);
  if (!values) {
    const unit = 10 ** Math.floor(Math.log10((max - min) / 6));
    const gap = [1, 2, 5, 10].map((factor) => factor * unit).find((each) => (max - min) / each <= 6) ?? unit;
    return Array.from({ length: 7 }, (_, at) => (Math.ceil(min / gap) + at) * gap).filter((value) => value <= max);
  }
  return values.filter((_, at) => at % Math.ceil(values.length / 7) === 0);
}
