// Draws compute, collectives and memory on one axis of time. A fold is a run of repeated blocks, which is
// squeezed into a narrow strip until the reader unfolds it.

/** Returns an element that describes a collective and up to `most` causes, first those of the table's `row`. */
function showTransfer(transfer, most, row) {
  const { kind, axes, bytes, phase, start, end, wait, causes } = transfer;
  const bucket = causes.length > 1 ? `, a bucket of ${causes.length} tensors` : "";
  const hidden = wait < 0.005 * (end - start) ? "all beside compute" : `compute waits for ${showTime(wait)}`;
  const inRowFirst = [...causes.filter((cause) => cause.row === row), ...causes.filter((cause) => cause.row !== row)];
  return make("div",
    make("div", swatch(kind), make("b", kind), ` over ${axes}${bucket}`),
    make("p.note", `${phase}, at ${showTime(start)}: ${showBytes(bytes)} in ${showTime(end - start)}, ${hidden}`),
    inRowFirst.slice(0, most).map((cause) => make("div.cause",
      make("div", code(cause.tensor), " ", make("span.note", cause.shape)),
      make("p.note", `${cause.source} \u2192 ${cause.target}, because ${cause.reason}`),
      showSite(cause.site))),
    causes.length > most && make("p.note.cause", `and ${causes.length - most} more; click to see them`));
}

/** `timeline.mark(row)` dims all collectives but those of one row of the table. */
const timeline = (() => {
  const canvas = byId("timeline");
  const laterTurns = sum(loops.map(({ start, end, turns }) => (turns - 1) * (end - start)));
  const total = Math.max(plan.time - laterTurns, work.at(-1)?.end ?? 0, 1);
  const memory = [];
  for (let i = 0, start = 0, bytes = 0; i < plan.memory.length; i += 2) {
    // The plan has the changes in time and in bytes.
    start += plan.memory[i];
    bytes += plan.memory[i + 1];
    if (memory.length) memory.at(-1).end = start;
    memory.push({ start, end: total, bytes });
  }

  /** Joins neighbouring ops with the same label. */
  function spans(label) {
    const joined = [];
    for (const op of work.filter((each) => each.name !== "reshard")) {
      const text = label(op), last = joined.at(-1);
      if (last?.label === text) last.end = op.end;
      else joined.push({ start: op.start, end: op.end, label: text, site: op.site, isSpan: true });
    }
    return joined.filter((span) => span.label);
  }
  const inBlock = ({ module, block }) => module.slice(block.length).replace(/^\./, "");
  const lanes = [
    { name: "phase", items: spans((op) => (op.phase === "recompute" ? "backward" : op.phase)), height: 18 },
    { name: "block", items: spans((op) => op.site.block), height: 18 },
    { name: "module", items: spans((op) => inBlock(op.site)), height: 18 },
    { name: "compute", items: work, height: 30 },
    ...[...new Set(transfers.map((each) => each.axes))].map((axes) => (
      { name: `over ${axes}`, items: transfers.filter((each) => each.axes === axes), height: 22 })),
  ].filter((lane) => lane.items.length);
  let bottom = 0;
  for (const lane of lanes) {
    lane.top = bottom;
    bottom += lane.height + 3;
  }
  const chart = { top: bottom + 30, height: 110 };
  const floor = chart.top + chart.height, height = floor + 22;
  // Against a far higher limit, the curve would be a flat line.
  const ceiling = plan.limit > 4 * plan.peak ? plan.peak || 1 : Math.max(plan.limit, plan.peak);

  const allFolds = plan.folds.map(([start, end, label, short]) => ({ start, end, label, short, isFold: true }));
  let folds = [];
  // A place is a position along the whole axis, from 0 to 1. Between two knots, it is linear in time.
  let knots = [];
  let view = [0, 1]; // the places at the chart's two edges
  let width = 0, left = 0; // in pixels: the canvas's width, and where the chart starts
  let picked = null; // the op or collective that was clicked
  let marked = null; // the number of the chosen row in the table of collectives

  /** Folds these runs of blocks, and unfolds the others. Each gets a narrow strip, however long it lasts. */
  function fold(wanted) {
    const open = (list) => total - sum(list.map((each) => each.end - each.start));
    const strip = (open(wanted) || total) * Math.min(0.08, 0.4 / wanted.length);
    folds = wanted.filter((each) => each.end - each.start > strip);
    knots = [{ time: 0, place: 0 }];
    function addKnot(time, length = time - knots.at(-1).time) {
      knots.push({ time, place: knots.at(-1).place + length });
    }
    for (const each of folds) {
      addKnot(each.start);
      addKnot(each.end, strip);
    }
    addKnot(total);
    knots = knots.map(({ time, place }) => ({ time, place: place / knots.at(-1).place }));
    byId("fold").checked = folds.length > 0;
  }

  /** Returns the index of the first item that passes, by bisection: all later ones must pass too. */
  function search(items, passes) {
    let [low, high] = [0, items.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (passes(items[middle])) high = middle;
      else low = middle + 1;
    }
    return low;
  }
  /** Converts a "time" to a "place", or the other way round. */
  function convert(value, from, to) {
    const index = clamp(search(knots, (knot) => knot[from] >= value), 1, knots.length - 1);
    const before = knots[index - 1], after = knots[index];
    const share = (value - before[from]) / (after[from] - before[from]) || 0;
    return before[to] + share * (after[to] - before[to]);
  }
  const placeAt = (x) => view[0] + ((x - left) / (width - left)) * (view[1] - view[0]);
  const timeAt = (x) => convert(clamp(placeAt(x), 0, 1), "place", "time");
  const xOf = (time) => clamp(left + ((convert(time, "time", "place") - view[0]) / (view[1] - view[0])) * (width - left), left - 1, width + 1);
  const yOf = (bytes) => floor - (bytes / ceiling) * chart.height;
  /** Returns the items, of a list in order of time, that overlap these times. */
  function between(items, from, to) {
    return items.slice(search(items, (each) => each.end >= from), search(items, (each) => each.start > to));
  }

  function draw() {
    width = canvas.clientWidth;
    if (!width) return;
    const context = blank(canvas, width, height), colours = {};
    const use = (name, alpha = 1) => {
      colours[name] ??= theme(name) || theme("faint");
      context.fillStyle = context.strokeStyle = colours[name];
      context.globalAlpha = alpha;
    };
    const textWidth = (text) => context.measureText(text).width;
    function write(text, x, y, align = "left", backed = false) {
      context.textAlign = align;
      if (backed) {
        context.save();
        use("card", 0.9);
        context.lineWidth = 4;
        context.lineJoin = "round";
        context.strokeText(text, x, y);
        context.restore();
      }
      context.fillText(text, x, y);
    }
    context.font = `11px ${theme("sans")}`;
    context.textBaseline = "middle";
    const names = lanes.map((lane) => (width < 600 ? lane.name.replace(/^over /, "") : lane.name));
    left = Math.round(clamp(Math.max(...names.map(textWidth)) + 10, 58, width / 4));

    use("faint");
    lanes.forEach((lane, i) => context.fillText(names[i], 0, lane.top + lane.height / 2, left - 6));
    write("memory", 0, chart.top - 17);
    for (const part of [0, 0.5, 1]) {
      use("faint");
      write(showBytes(part * ceiling), 0, yOf(part * ceiling));
      use("line");
      context.fillRect(left, Math.round(yOf(part * ceiling)), width, 1);
    }
    context.beginPath();
    context.rect(left, 0, width - left, height);
    context.clip();
    const [from, to] = [timeAt(left), timeAt(width)];
    const squeezed = (item) => folds.some((each) => each.start <= item.start && item.end <= each.end);

    for (const lane of lanes) {
      if (!lane.items[0].isSpan) {
        use("well");
        context.fillRect(left, lane.top, width, lane.height);
      }
      let reached = -Infinity;
      for (const item of between(lane.items, from, to)) {
        if (item.isSpan && squeezed(item)) continue;
        const x = xOf(item.start), size = xOf(item.end) - x;
        if (!item.kind && x + size < reached + 0.25 && item !== picked) continue; // too small to see
        reached = x + size;
        const dimmed = marked !== null && item.kind && !item.causes.some((cause) => cause.row === marked);
        if (item.isSpan) use("line", 0.7);
        else use(item.kind ?? item.phase, dimmed ? 0.15 : 1);
        // A collective stays visible however short it is.
        context.fillRect(x, lane.top, size > 3 ? size - 1 : Math.max(size, item.kind ? 1 : 0.25), lane.height);
        if (item === picked) {
          use("ink");
          context.strokeRect(x - 0.5, lane.top + 0.5, Math.max(size, 2), lane.height - 1);
        }
        if (size < 20 || dimmed) continue;
        const full = item.label ?? item.kind ?? item.name, parts = full.split(".");
        const text = [full, parts.slice(-2).join("."), parts.at(-1)].find((each) => textWidth(each) < size - 7);
        use(item.isSpan ? "ink" : "card");
        if (!item.isSpan) context.fillStyle = item.phase === "backward" && !item.kind ? "#fff" : "#0c1220";
        if (text) write(text, x + 4, lane.top + lane.height / 2 + 0.5);
      }
    }

    // Each column shows the most that is held in it, so no peak falls between two pixels.
    const tops = new Float64Array(Math.ceil(width) + 2);
    for (const { start, end, bytes } of between(memory, from, to)) {
      for (let x = Math.floor(xOf(start)), last = xOf(end); x <= last; x++) tops[x] = Math.max(tops[x], bytes);
    }
    const curve = new Path2D();
    for (let x = left; x <= width; x++) {
      curve.lineTo(x, yOf(tops[x]));
      curve.lineTo(x + 1, yOf(tops[x]));
    }
    use("memory");
    context.stroke(curve);
    curve.lineTo(width + 1, floor);
    curve.lineTo(left, floor);
    use("memory", 0.22);
    context.fill(curve);

    for (const each of between(folds, from, to)) {
      const x = xOf(each.start), size = xOf(each.end) - x, top = lanes[0].height + 3;
      use("card", 0.6);
      context.fillRect(x, top, size, floor - top);
      use("faint", 0.8);
      for (let y = top; y < floor; y += 6) {
        context.fillRect(x, y, 1, 3);
        context.fillRect(x + size - 1, y, 1, 3);
      }
      use("ink");
      const text = [each.label, each.short, each.short.replace(/(\d+) more/, "+$1"), "\u22ef"].find((words) => textWidth(words) < size - 4);
      if (text) write(text, x + size / 2, top + 9.5, "center", true);
    }

    for (const each of between(loops, from, to)) {
      const x = xOf(each.start), size = xOf(each.end) - x, text = `\u00d7 ${each.turns} turns`;
      use("ink");
      context.strokeRect(x + 0.5, 0.5, size - 1, floor - 1);
      if (textWidth(text) < size - 8) write(text, x + size / 2, floor - 10, "center", true);
    }

    use("limit");
    const fits = ceiling >= plan.limit, limit = `limit ${showBytes(plan.limit)}${fits ? "" : " \u2191"}`;
    write(limit, width - 2, (fits ? yOf(plan.limit) : chart.top) - 9, "right");
    if (fits) {
      for (let x = left; x < width; x += 9) context.fillRect(x, yOf(plan.limit) - 0.5, 5, 1.5);
    }
    const peak = memory.find((each) => each.bytes === plan.peak);
    if (peak && peak.end >= from && peak.start <= to) {
      const x = xOf(peak.start), y = yOf(plan.peak), text = `peak ${showBytes(plan.peak)}`;
      use("ink");
      context.beginPath();
      context.arc(x, y, 3, 0, 2 * Math.PI);
      context.fill();
      const high = y < chart.top + 16, room = width - (high ? textWidth(limit) + 12 : 0) - textWidth(text) / 2;
      write(text, clamp(x, left + textWidth(text) / 2 + 2, room), (high ? chart.top : y) - 10, "center", true);
    }

    // Ticks are round times in the open stretches. A fold's two ends show how much it hides.
    use("faint");
    const stops = [from, ...between(folds, from, to).flatMap((each) => [each.start, each.end]), to];
    const open = range(stops.length / 2).map((i) => [stops[2 * i], stops[2 * i + 1]]).filter(([a, b]) => a < b);
    const [first, last] = open.reduce((a, b) => (b[1] - b[0] > a[1] - a[0] ? b : a), open[0] ?? [from, to]);
    const rough = ((last - first) * 90) / (xOf(last) - xOf(first)), power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const [unit, size] = [["s", 1e9], ["ms", 1e6]].find(([, ns]) => to >= ns) ?? ["\u00b5s", 1e3];
    const digits = clamp(Math.ceil(-Math.log10(step / size) - 1e-9), 0, 9);
    const ending = to >= total - 1 ? showTime(total) : "", room = ending ? width - (textWidth(ending) + 14) : width;
    write(ending, width - 4, floor + 12, "right");
    if (ending) context.fillRect(width - 1, floor, 1, 16);
    let taken = 0;
    for (const [a, b] of open.length ? open : [[from, to]]) {
      for (let n = Math.ceil(a / step); n * step <= b; n++) {
        const x = xOf(n * step), text = `${((n * step) / size).toFixed(digits)} ${unit}`;
        if (x < taken || x + textWidth(text) + 4 > room) continue;
        context.fillRect(x, floor, 1, 16);
        write(text, x + 4, floor + 12);
        taken = x + textWidth(text) + 12;
      }
    }
  }

  /** Returns the op, collective, span, fold or level of memory that is drawn at this point, if any. */
  function itemAt(x, y) {
    if (x < left) return null;
    const time = timeAt(x), lane = lanes.find((each) => each.top <= y && y < each.top + each.height + 3);
    if (!lane) return y < floor ? between(memory, time, time).at(-1) : null;
    const folded = lane !== lanes[0] && between(folds, time, time)[0];
    const distance = (item) => Math.max(xOf(item.start) - x, x - xOf(item.end));
    const near = between(lane.items, timeAt(x - 3), timeAt(x + 3)).sort((a, b) => distance(a) - distance(b))[0];
    return folded && !near?.kind ? folded : near;
  }

  function describe(item, most) {
    const lasts = `at ${showTime(item.start)}, for ${showTime(item.end - item.start)}`;
    if (item.kind) return showTransfer(item, most, marked);
    if (item.isFold) return make("div", make("b", code(item.label)), make("p.note", `folded ${lasts}; click to unfold`));
    if (item.isSpan) return make("div", make("b", code(item.label)), make("p.note", lasts));
    if (!item.name) return make("div", make("b", showBytes(item.bytes)), ` held at ${showTime(item.start)}`);
    return make("div", swatch(item.phase), make("b", item.name), make("p.note", `${item.phase}, ${lasts}`), showSite(item.site));
  }

  let isDrawPending = false;
  /** Shows this stretch of the axis, from the next frame on. */
  function showPlaces(start, length) {
    length = clamp(length, 1e-7, 1);
    start = clamp(start, 0, 1 - length);
    view = [start, start + length];
    if (isDrawPending) return;
    isDrawPending = true;
    requestAnimationFrame(() => {
      isDrawPending = false;
      draw();
    });
  }
  const extent = () => view[1] - view[0];
  const move = (share) => showPlaces(view[0] + share * extent(), extent());
  function zoom(factor, place = (view[0] + view[1]) / 2) {
    factor = clamp(factor, 1e-7 / extent(), 1 / extent());
    showPlaces(place - (place - view[0]) * factor, extent() * factor);
  }
  function pick(item) {
    picked = item;
    byId("picked").hidden = !item;
    byId("picked").replaceChildren(item ? describe(item, Infinity) : "");
    move(0);
  }

  let drag = null;
  canvas.onpointerdown = (event) => {
    drag = { x: event.clientX, moved: false };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!drag || !event.buttons || (!drag.moved && Math.abs(event.clientX - drag.x) < 4)) return;
    move((drag.x - event.clientX) / (width - left));
    drag = { x: event.clientX, moved: true };
  };
  canvas.onclick = (event) => {
    if (drag?.moved) return;
    const item = itemAt(event.offsetX, event.offsetY);
    if (item?.isFold) {
      fold(folds.filter((each) => each !== item));
      showPlaces(0, 1);
    } else {
      pick(item?.kind || item?.name ? item : null);
    }
  };
  canvas.ondblclick = (event) => zoom(0.25, placeAt(event.offsetX));
  canvas.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(clamp(event.deltaY, -50, 50) / 100), placeAt(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(event.deltaX / width);
    else return;
    event.preventDefault();
  }, { passive: false });
  canvas.onkeydown = (event) => {
    const keys = { "+": () => zoom(0.5), "-": () => zoom(2), ArrowLeft: () => move(-0.2), ArrowRight: () => move(0.2) };
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
  explain(canvas, (x, y) => {
    const item = itemAt(x, y);
    return item && describe(item, 2);
  });
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-reset").onclick = () => showPlaces(0, 1);
  byId("fold").onchange = (event) => {
    fold(event.target.checked ? allFolds : []);
    showPlaces(0, 1);
  };

  const kinds = new Set([...work.map((op) => op.phase), ...transfers.map((each) => each.kind)]);
  byId("legend").append(...[...kinds].map((kind) => make("li", swatch(kind), kind)));
  byId("at-peak").textContent = `At the peak: ${plan.atPeak.map(([name, bytes]) => `${showBytes(bytes)} of ${name}`).join(", ")}.`;
  byId("at-peak").hidden = !plan.atPeak.length;
  fold(allFolds);
  byId("fold-label").hidden = !folds.length;
  draw();
  new ResizeObserver(() => {
    if (canvas.clientWidth !== width) move(0);
  }).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

  return {
    mark(row) {
      marked = row;
      showPlaces(0, 1);
      pick(transfers.find((each) => each.causes.some((cause) => cause.row === row)));
      if (row !== null) canvas.scrollIntoView({ block: "nearest" });
    },
  };
})();
