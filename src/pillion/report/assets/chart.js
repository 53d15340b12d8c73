// What all charts share.

const view = { zoom: null, log: false, smoothing: byId("smoothing").value / 100, hiddenMarks: new Set() };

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

  mount(data, series, yScale, hooks, yAxis = {}) {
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
        { ...axis, size: 28, space: 55, incrs: whole },
        {
          ...axis,
          ...yAxis,
          space: 34,
          size: (_, labels) => 16 + 6.5 * Math.max(5, ...(labels ?? []).map((each) => each.length)),
        },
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

function padded(low, high, log) {
  if (low == null || !Number.isFinite(high - low)) return log ? [0.1, 10] : [0, 1];
  if (log) {
    const factor = high > low ? high ** 0.06 / low ** 0.06 : 2;
    return [Math.max(low / factor, 1e-307), Math.min(Math.max(high * factor, 1e-306), 1e308)];
  }
  const room = high - low > Math.abs(high) * 1e-12 ? (high - low) * 0.06 : Math.abs(high) * 0.1 || 1;
  return [low - room, high + room];
}
