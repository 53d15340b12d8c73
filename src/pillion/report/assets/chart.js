// What all charts share.

/**
 * The step axis, the controls, and drawing only while on screen. A kind of chart adds `draw()`, `stops()`, the rising
 * steps at which there is something to read, and `describe(step, reach, value)`, the tooltip's rows.
 */
class Chart {
  constructor(name) {
    Object.assign(this, { name, plot: null, stale: true, onScreen: false });
    this.holder = Object.assign(el("div.plot"), {
      tabIndex: 0,
      role: "application",
      ariaRoleDescription: "chart",
      ariaLabel: printable(name),
    });
    [this.note, this.figures, this.selection] = [el("span.faint.note"), el("span"), el("div.selection")];
    const title = Object.assign(el("h3", name), { title: printable(name) });
    this.card = el("div.card", el("div.head", title, this.figures), this.holder, this.note);
    this.keys = new Keys(this);
    listenToPointers(this);
    const onChange = (entries) => {
      this.onScreen = entries.at(-1).isIntersecting;
      if (this.onScreen && this.stale) this.draw();
    };
    new IntersectionObserver(onChange, { rootMargin: "600px" }).observe(this.card);
    new ResizeObserver(() => this.holder.clientWidth && this.plot?.setSize(this.size())).observe(this.holder);
  }

  stepsIn(pixels) {
    return this.plot.posToVal(pixels, "x") - this.plot.posToVal(0, "x");
  }

  tellIfThinned(shown, logged, noun) {
    this.note.textContent = shown < logged ? `Thinned to ${count(shown)} of ${plural(logged, noun)}` : "";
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
      padding: [14, 22, 0, 0],
      legend: { show: false },
      cursor: { show: false }, // uPlot's own knows only the mouse, and only inside the axes
      scales: { x: { time: false, range: () => [...stepRange()] }, y: yScale },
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
      hooks: { ...hooks, draw: [...hooks.draw, () => this.keys.show()] },
    };
    this.plot?.destroy();
    this.plot = new uPlot(options, data, this.holder);
    this.plot.over.append(this.selection, Object.assign(el("div.cursor"), { hidden: true }));
    this.stale = false;
  }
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

function padded(low, high, log) {
  if (low == null || !Number.isFinite(high - low)) return log ? [0.1, 10] : [0, 1];
  if (log) {
    const factor = high > low ? high ** 0.06 / low ** 0.06 : 2;
    return [Math.max(low / factor, 1e-307), Math.min(Math.max(high * factor, 1e-306), 1e308)];
  }
  const room = high - low > Math.abs(high) * 1e-12 ? (high - low) * 0.06 : Math.abs(high) * 0.1 || 1;
  return [low - room, high + room];
}
