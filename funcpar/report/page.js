// Unpacks the plan, defines the helpers that the other scripts share, and fills in the head of the page.
// Names from the plan reach the page only through `make`, as text.

const byId = (id) => document.getElementById(id);
const packed = Uint8Array.from(atob(byId("data").textContent), (letter) => letter.charCodeAt(0));
const plan = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const clamp = (x, low, high) => Math.max(low, Math.min(x, high));
const range = (n) => [...Array(n).keys()];

/** `make("p.note", ...)` is a paragraph of that class. Strings become text, and false items are left out. */
function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Returns an element that shows a name as code, and lets it wrap after its dots. */
const code = (text) => make("code", text.split(/(?<=\.)(?!\.)(?<!\.\.)/).flatMap((part) => [part, make("wbr")]));

/** Shows a value in the largest unit that it reaches. Each unit is `step` times the one before. */
function scaled(value, units, step) {
  let power = 0;
  while (value >= step && power < units.length - 1) {
    value /= step;
    power += 1;
  }
  return `${value >= 100 ? Math.round(value) : Number(value.toPrecision(3))}\u00a0${units[power]}`;
}
const showBytes = (count) => scaled(count, ["B", "KiB", "MiB", "GiB", "TiB"], 1024);
const showTime = (ns) => scaled(ns / 1000, ["\u00b5s", "ms", "s"], 1000);
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Returns an element in one of the theme's colours. `width` is its share of its parent's. */
function filled(kind, colour, width) {
  const element = make(kind);
  element.style.background = `var(--${CSS.escape(colour)})`;
  if (width !== undefined) element.style.width = `${100 * width}%`;
  return element;
}
const swatch = (colour) => filled("span.swatch", colour);
const meter = (...parts) => make("div.meter", parts.map(([colour, share]) => filled("span", colour, share || 0)));

/** Clears a canvas at this size in CSS pixels, and returns its context. */
function blank(canvas, width, height) {
  const ratio = window.devicePixelRatio || 1;
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  canvas.style.height = `${height}px`;
  const context = canvas.getContext("2d");
  context.scale(ratio, ratio);
  return context;
}

/** While the pointer is on the canvas, shows what `describe(x, y)` returns. */
function explain(canvas, describe) {
  const tip = byId("tip");
  canvas.addEventListener("pointermove", (event) => {
    const content = !event.buttons && describe(event.offsetX, event.offsetY);
    tip.hidden = !content;
    if (!content) return;
    tip.replaceChildren(content);
    const { clientWidth, clientHeight } = document.documentElement;
    const fits = event.clientY + 18 + tip.offsetHeight < clientHeight;
    tip.style.left = `${clamp(event.clientX + 12, 8, clientWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.max(0, fits ? event.clientY + 18 : event.clientY - tip.offsetHeight - 10)}px`;
  });
  canvas.addEventListener("pointerleave", () => {
    tip.hidden = true;
  });
}

/** Fills a box with the first items, and a button for more. */
function paged(box, items, build, first) {
  const more = make("button.more");
  let shown = 0;
  more.onclick = () => {
    const count = shown ? 50 : first;
    more.before(...items.slice(shown, shown + count).map(build));
    shown += count;
    more.textContent = `Show more (${items.length - shown} left)`;
    if (shown >= items.length) more.remove();
  };
  box.append(more);
  more.onclick();
  return box;
}

/** The places in the model that ops come from: each has a module and a line of source. */
const sites = plan.sites.map(([module, block, lineIndex]) => {
  const [type, file, line, text] = plan.lines[lineIndex];
  return { module, block, type, file, line, text };
});

/** The ops, in the order in which they run. The plan has four numbers for each. */
const work = [];
for (let i = 0, clock = 0; i < plan.work.length; i += 4) {
  const [idleBefore, duration, opIndex, siteIndex] = plan.work.slice(i, i + 4);
  const start = clock + idleBefore;
  const [name, phase] = plan.ops[opIndex];
  clock = start + duration;
  work.push({ start, end: clock, name, phase, site: sites[siteIndex] });
}

/** The loops. The times of ops and collectives count only the first turn of each. */
const loops = plan.loops.map(([start, end, turns]) => ({ start, end, turns }));

/** Returns how often an op or a collective runs in one call. */
function turnsOf({ start, end }) {
  const middle = (start + end) / 2;
  return loops.find((loop) => loop.start < middle && middle < loop.end)?.turns ?? 1;
}

/** The collectives. Each has a cause for every tensor that it carries. */
const transfers = plan.transfers.map(([kind, axes, bytes, phase, start, end, wait, carried]) => {
  const causes = carried.map(([tensor, causeIndex, site, row]) => {
    const [shape, source, target, bytes, reason] = plan.causes[causeIndex];
    return { tensor, shape, source, target, bytes, reason, site: sites[site], row };
  });
  return { kind, axes: axes.join(", "), bytes, phase, start, end, wait, causes };
});

/** Returns elements that show a site's module, its place in the source, and the line itself. */
function showSite(site, module = site.module) {
  const place = site.file && make("span.note", `${site.file.split("/").pop()}:${site.line}`);
  if (place) place.title = site.file;
  return [
    (module || site.type) && make("div", make("b", code(module)), " ", make("span.note", site.type)),
    place && make("div", place, " ", make("code", site.text)),
  ];
}

{
  const devices = product(plan.axes.map(([, size]) => size));
  const mesh = plan.axes.map(([name, size]) => `${name}=${size}`).join(", ");
  byId("title").textContent = document.title = `Plan for ${plan.title}`;
  byId("subtitle").textContent = `${counted(devices, `${plan.hardware} device`)} as Mesh(${mesh})`
    + ` \u00b7 ${plan.basis} hardware \u00b7 ${plan.nearness}`;

  const total = (items, key) => sum(items.map(key));
  const length = (item) => (item.end - item.start) * turnsOf(item);
  const bytes = (transfer) => transfer.bytes * turnsOf(transfer);
  const shares = (items, key, value, whole) =>
    [...new Set(items.map(key))].map((k) => [k, total(items.filter((x) => key(x) === k), value) / whole]);
  const figure = (name, value, bar, note) =>
    make("div", make("dt.note", name), make("dd", make("b", value), bar, make("p.note", note)));
  const waiting = transfers.length ? Math.max(0, plan.time - total(work, length)) : 0;
  const recomputing = plan.recomputation ? `, ${showTime(plan.recomputation)} recomputing` : "";
  const moved = total(transfers, bytes);
  byId("figures").append(
    figure("Time per call", showTime(plan.time), meter(...shares(work, (x) => x.phase, length, plan.time)),
      `${showTime(waiting)} waiting${recomputing || " for collectives"}`),
    figure("Peak memory", showBytes(plan.peak), meter([plan.peak > plan.limit ? "limit" : "memory", plan.peak / plan.limit]),
      `of ${showBytes(plan.limit)}, on the fullest device`),
    figure("Collectives", total(transfers, turnsOf).toLocaleString("en"), meter(...shares(transfers, (x) => x.kind, bytes, moved)),
      `${showBytes(moved)} in ${showTime(total(transfers, length))}`),
    figure("Fused kernels", String(total(plan.kernels, ([, n]) => n)), null,
      plan.kernels.map(([name, n]) => `${n} ${name}`).join(", ") || "no pattern matched"),
  );
  byId("loops").hidden = !loops.length;
  byId("loops").textContent = `Runs in ${plan.loopsText}. The chart shows one turn.`;
  byId("advice").hidden = !plan.advice;
  byId("advice").textContent = plan.advice;
  byId("fallbacks").hidden = !plan.fallbacks.length;
  byId("fallbacks").append("These ops have no rule, and run replicated: ", make("code", plan.fallbacks.join(", ")));
}
