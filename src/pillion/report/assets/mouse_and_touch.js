// A mouse or a finger on a chart: pointing or tapping reads a value, and a drag across it zooms.

// In pixels: how far a press may move and still be a click, and how near to a mark counts as on it.
const TOLERANCE = { mouse: 6, touch: 14 };

function listenToPointers(chart) {
  const { holder } = chart;
  let press = null;
  const tolerance = (event) => TOLERANCE[event.pointerType] ?? TOLERANCE.touch;
  const box = () => chart.plot.over.getBoundingClientRect();
  const inside = (event) => clamp(event.clientX - box().left, 0, box().width);
  const read = (event) => {
    const { clientX: x, clientY: y } = event;
    const [step, value] = [chart.plot.posToVal(inside(event), "x"), chart.plot.posToVal(y - box().top, "y")];
    const clear = event.pointerType !== "mouse" && holder.getBoundingClientRect();
    chart.keys.release();
    markStep(step);
    showTooltip(chart.describe(step, chart.stepsIn(tolerance(event)), value), x, y, clear);
  };
  const select = (from, to) =>
    styled(chart.selection, { left: `${Math.min(from, to)}px`, width: `${Math.abs(to - from)}px` });
  const letGo = () => {
    press = null;
    select(0, 0);
  };
  const on = (type, act) => holder.addEventListener(type, (event) => chart.plot && event.isPrimary && act(event));

  on("pointerdown", (event) => {
    if (event.button) return;
    press = { at: inside(event), isDrag: false };
    holder.setPointerCapture(event.pointerId);
  });
  on("pointermove", (event) => {
    if (press) press.isDrag = Math.abs(inside(event) - press.at) > tolerance(event);
    if (press?.isDrag) hideTooltip();
    else if (event.pointerType === "mouse") read(event);
    if (press) select(press.at, press.isDrag ? inside(event) : press.at);
  });
  on("pointerup", (event) => {
    if (!press) return;
    const steps = [press.at, inside(event)].map((at) => chart.plot.posToVal(at, "x"));
    if (press.isDrag) zoomTo([Math.min(...steps), Math.max(...steps)]);
    else read(event);
    letGo();
  });
  on("pointercancel", letGo); // the browser has taken the gesture, to scroll
  // A finger leaves with every tap.
  on("pointerleave", (event) => event.pointerType === "mouse" && !chart.keys.isReading && hideTooltip());
  holder.addEventListener("dblclick", () => zoomTo(null));
}
