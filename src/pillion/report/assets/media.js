// Logged text, pictures, videos and files, each name with a slider over its steps.

function mediaElement(item) {
  if (item.text != null) return el("pre.setting", item.text);
  if (item.base64 == null) return el("span.faint", item.note);
  const source = `data:${item.mime ?? "application/octet-stream"};base64,${item.base64}`;
  if (!item.mime)
    return Object.assign(el("a", `${item.name} (${plural(item.size, "byte")})`), { href: source, download: item.name });
  if (item.mime.startsWith("video/")) return Object.assign(el("video"), { src: source, controls: true, loop: true });
  const image = Object.assign(el("img"), { src: source, alt: printable(item.caption) });
  image.addEventListener("load", () => image.classList.toggle("small", image.naturalHeight < 220));
  return image;
}

function mediaCard(run, { name, items, count: logged }) {
  const [frame, where, caption] = [el("div.frame"), el("span.faint"), el("div.caption.faint")];
  const slider = input({
    type: "range",
    max: items.length - 1,
    ariaLabel: "Step",
    hidden: items.length < 2,
  });
  const show = () => {
    const item = items[slider.value];
    frame.replaceChildren(mediaElement(item));
    const share = logged > items.length ? ` · ${items.length} of ${count(logged)} included` : "";
    where.textContent = `step ${count(item.step)}${share}`;
    caption.textContent = printable(item.caption);
  };
  slider.value = items.length - 1;
  slider.addEventListener("input", show);
  show();
  const owner = runs.length > 1 && el("span.faint", dot(run.colour), run.name);
  return el("div.card.reel", el("div.head", el("h3", name), where, owner), frame, caption, slider);
}
