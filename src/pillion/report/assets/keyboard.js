// The keyboard on a chart: a cursor that goes from point to point, and zoom around it.

const KEYS_HINT = "← → read, with Shift faster · + − zoom · 0 resets";
const STRIDE = 1 / 20; // of the steps in view

class Keys {
  constructor(chart) {
    Object.assign(this, { chart, step: Infinity, isReading: false });
    const { holder } = chart;
    holder.addEventListener("focus", () => holder.matches(":focus-visible") && this.begin());
    holder.addEventListener("blur", () => this.isReading && this.end());
    holder.addEventListener("keydown", (event) => {
      const act = !(event.ctrlKey || event.metaKey || event.altKey) && this.actionOf(event);
      if (!act) return;
      event.preventDefault();
      if (!this.isReading) this.begin();
      act();
      this.show();
    });
  }

  actionOf({ key, shiftKey }) {
    const { chart } = this;
    return {
      ArrowLeft: () => this.move(-1, shiftKey),
      ArrowRight: () => this.move(1, shiftKey),
      ArrowUp: chart.climb && (() => chart.climb(this.step, 1)),
      ArrowDown: chart.climb && (() => chart.climb(this.step, -1)),
      Home: () => this.goTo(-Infinity),
      End: () => this.goTo(Infinity),
      "+": () => this.zoom(1 / 2),
      "=": () => this.zoom(1 / 2),
      "-": () => this.zoom(2),
      0: () => zoomTo(null),
      Escape: () => this.end(),
    }[key];
  }

  begin() {
    if (this.chart.stale) this.chart.draw();
    this.isReading = true;
    const [first, last] = stepRange();
    const inView = this.chart.stops().filter((step) => step >= first && step <= last);
    const wanted = clamp(this.step, first, last);
    this.step = inView.length ? inView[nearest(inView, wanted)] : wanted;
    queueMicrotask(() => this.show()); // uPlot lays a new chart out in one
  }

  /** Another pointer has the tooltip now. */
  release() {
    this.isReading = false;
  }

  end() {
    this.release();
    hideTooltip();
  }

  move(direction, isFast) {
    const [stops, [first, last]] = [this.chart.stops(), stepRange()];
    const beyond = this.step + direction * (isFast ? (last - first) * STRIDE : 0);
    const next = direction > 0 ? stops.find((step) => step > beyond) : stops.findLast((step) => step < beyond);
    this.goTo(next ?? direction * Infinity);
  }

  /** The view follows the cursor. */
  goTo(step) {
    const [stops, [first, last]] = [this.chart.stops(), stepRange()];
    if (stops.length) this.step = clamp(step, stops[0], stops.at(-1));
    if (this.step < first || this.step > last) this.zoom(1);
  }

  zoom(factor) {
    const [first, last] = stepRange();
    const width = Math.round((last - first) * factor);
    const from = Math.round(this.step - width / 2);
    zoomTo([from, from + width]);
  }

  /** Also after each redraw and scroll, so that it never tells of what is no longer there. */
  show() {
    if (!this.isReading) return;
    const { chart, step } = this;
    const [box, [first, last]] = [chart.plot.over.getBoundingClientRect(), stepRange()];
    if (box.bottom < 0 || box.top > innerHeight || step < first || step > last) return hideTooltip();
    const hint = el("div.faint.hint", KEYS_HINT, chart.climb && " · ↑ ↓ bins");
    const x = box.left + (box.width * (step - first)) / (last - first);
    markStep(step);
    showTooltip([...chart.describe(step, 0), hint], x, box.top, chart.holder.getBoundingClientRect());
  }
}
