"use strict";
// Corpus text reaches the page only as text nodes, through `make`.

const byId = (id) => document.getElementById(id);
const PAGE = 200;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat());
  return element;
}
const div = (className, ...children) => make("div", { className }, ...children);
const span = (className, ...children) => make("span", { className }, ...children);
const heading = (title, remark = "") => make("h3", {}, title, " ", span("note", remark));

// A shard is inside the page or, if the dictionary is wide, a script beside it that calls `arrived`.
const awaited = {};
const arrived = (name, text) => awaited[name].splice(0).forEach((resolve) => resolve(text));

function packed(name) {
  const folder = byId("browser").dataset.shards;
  if (!folder) return byId(`shard-${name}`).textContent;
  return new Promise((resolve) => {
    (awaited[name] ??= []).push(resolve);
    const script = make("script", { src: `${folder}/${name}.js`, onload: () => script.remove() });
    script.onerror = () => {
      const lost = `The features are in the folder ${decodeURIComponent(folder)}, which must stay beside this file.`;
      byId("overview").prepend(make("p", { className: "caution" }, lost));
    };
    document.head.append(script);
  });
}

async function unpack(name) {
  const binary = atob(await packed(name));
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// Pieces of a page

const visible = (text) => text.replaceAll("\n", "⏎").replaceAll("\t", "⇥");
const short = (value) => String(Number(value.toPrecision(3)));
const percent = (value) => `${Number((100 * value).toPrecision(2))}%`;

function token(text) {
  return span("token", text.trim() ? visible(text).trim() : visible(text).replaceAll(" ", "␣"));
}

// An empty piece, part of a character, joins the next one.
function spelled(index, [numbers, levels], maximum) {
  const [tokens, values] = [[], []];
  let carried = 0;
  numbers.forEach((number, i) => {
    carried = Math.max(carried, levels[i]);
    if (!index.pieces[number]) return;
    tokens.push(index.pieces[number]);
    values.push(Number(short((carried * maximum) / index.levels)));
    carried = 0;
  });
  return [tokens, values];
}

function example(index, stored, maximum) {
  const [tokens, values] = spelled(index, stored, maximum);
  const pieces = tokens.flatMap((piece, i) => {
    const text = i || !piece.trim() ? piece : piece.replace(/^ /, "");
    if (!values[i]) return visible(text);
    const space = /^ \S/.test(text) ? " " : "";
    const mark = make("mark", { title: values[i] }, visible(text.slice(space.length)));
    mark.style.setProperty("--level", `${Math.min(100, 15 + (85 * values[i]) / maximum)}%`);
    return [space, mark];
  });
  return div("example", span("peak", short(Math.max(...values))), span("text", pieces));
}

function row(index, latent, figure) {
  const label = index.label[latent];
  return make(
    "a",
    { className: "row", href: `#${latent}` },
    span("number", String(latent)),
    label
      ? make("span", { className: "tokens label-text", title: label }, label)
      : span("tokens", index.firesOn[latent].split("\x1f").filter(Boolean).map(token)),
    span("note", figure),
  );
}

function histogram(page, maximum) {
  const counts = page.histogram.slice(0, page.histogram.findLastIndex((count) => count) + 1);
  const tallest = Math.log1p(Math.max(...counts));
  const bars = counts.map((count, i) => {
    const range = `${short(i * page.binWidth)} to ${short((i + 1) * page.binWidth)}`;
    const bar = make("div", { title: `${range}: ${count.toLocaleString("en")} tokens` });
    bar.style.height = `${(100 * Math.log1p(count)) / tallest}%`;
    return bar;
  });
  return [div("histogram", bars), div("ends note", span("", "0"), span("", short(maximum)))];
}

function labels(index, page) {
  return page.labels.map(([text, author, detection, baseline]) => {
    const by = author === index.rules ? "A rule about tokens, not model-written" : `Written by ${author}`;
    const score = detection === "n/a" ? "Not scored." : `Detection ${detection}; an unrelated label ${baseline}.`;
    return div("meaning", div("text", text), div("note", `${by}. ${score}`));
  });
}

function selfExplanation({ text, evidence, threshold, sweeps }) {
  const cells = (sweep, i) => [
    make("td", { className: "note" }, short(sweep.scales[i])),
    make("td", { className: i === sweep.best ? "text best" : "text" }, visible(sweep.completions[i])),
  ];
  const titles = sweeps.flatMap((sweep) => ["Scale", `Asked to ${sweep.prompt} it`]);
  const table = make(
    "table",
    {},
    make("tr", {}, titles.map((title) => make("th", {}, title))),
    sweeps[0].scales.map((_, i) => make("tr", {}, sweeps.flatMap((sweep) => cells(sweep, i)))),
  );
  const needed = `Evidence ${evidence.toFixed(1)}; one random direction in twenty passes ${threshold.toFixed(1)}.`;
  return div(
    "meaning wraps",
    div("text", text === null ? "No explanation" : `“${text}”`),
    div("note", `In the model’s own words. ${needed}`),
    make("details", { open: true }, make("summary", {}, "Every scale, with the chosen ones marked"), div("scroll", table)),
  );
}

function featurePage(index, latent, page) {
  const [count, maximum] = [index.counts[latent], index.maximum[latent]];
  const list = (examples) => examples.map((one) => example(index, one, maximum));
  const bands = page.bands.map((examples, band) => {
    const [low, high] = [band, band + 1].map((edge) => (100 * edge) / page.bands.length);
    const title = heading(`${low}% to ${high}% of the maximum`, "drawn at random");
    return examples.length ? [title, ...list(examples)] : [];
  });
  const promotes = page.promotes.map((number) => index.pieces[number]);
  const near = page.neighbours // neurons and principal axes are all at right angles, and have none
    .filter((_, i) => page.cosines[i] >= 0.005)
    .map((other, i) => row(index, other, page.cosines[i].toFixed(2)));
  const summary = count
    ? `Fires on ${percent(count / index.tokens)} of tokens (${count.toLocaleString("en")} of ` +
      `${index.tokens.toLocaleString("en")}). Its maximum is ${maximum}.`
    : `Never fired in ${index.tokens.toLocaleString("en")} tokens.`;
  return [
    make("h1", {}, `Latent ${latent}`),
    div("note", summary),
    div("meanings", labels(index, page), page.self ? selfExplanation(page.self) : []),
    div(
      "columns",
      div("", count ? [heading("Strongest examples"), ...list(page.top)] : [], bands.reverse().flat()),
      div(
        "",
        count ? [heading("Activations", "counts on a log scale"), ...histogram(page, maximum)] : [],
        promotes.length ? [heading("Promotes", "as the next token"), div("", promotes.map(token))] : [],
        near.length ? [heading("Nearest neighbours", index.roughNeighbours ? "by decoder cosine; some may be missed" : "by decoder cosine"), ...near] : [],
      ),
    ),
  ];
}

function miss(index, { latents, texts, answer, strength, reason, examples }) {
  const outcome = (i) =>
    i + 1 === answer
      ? span("good", `fired, at ${percent(strength)} of its maximum`)
      : span("warn", "the judge’s choice");
  const quoted = texts.map((text, i) =>
    div("", span("text", `“${visible(text)}” `), texts.length > 1 ? outcome(i) : []),
  );
  const sides = latents.map((latent, i) => {
    const link = make("a", { href: `#${latent}` }, `Latent ${latent}`);
    return div(
      "",
      make("h3", {}, link, " ", latents.length > 1 ? outcome(i) : []),
      examples[i].map((one) => example(index, one, index.maximum[latent])),
    );
  });
  return div("miss", quoted, div("sides", sides), div("note text", `The judge: ${reason || "no reason given."}`));
}

// Search: a latent's number, its labels, the tokens it fires on or promotes, and its strongest examples

let searched;
async function readSearched(index) {
  const texts = []; // a wide dictionary has too many examples to read them all
  for (let shard = 0; index.inline && shard * index.shard < index.counts.length; shard++) {
    for (const page of await unpack(shard)) {
      texts.push(page.top.map(([numbers]) => numbers.map((i) => index.pieces[i]).join("").toLowerCase()));
    }
  }
  return { texts, ...(await unpack("search")) };
}

async function matches(index, query) {
  const all = index.counts.map((_, latent) => latent);
  if (!query) return all.sort((a, b) => !index.counts[a] - !index.counts[b]);
  const { texts, firesOn, promotes, meanings } = await (searched ??= readSearched(index));
  const same = (text) => text.trim().toLowerCase() === query;
  const literal = query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const phrase = new RegExp(/^\w/.test(query) ? `\\b${literal}` : literal); // "war", not "toward"
  const scores = all.map((latent) => {
    const rank = firesOn[latent].findIndex(same);
    return (
      15 * meanings[latent].some((text) => phrase.test(text.toLowerCase())) +
      1000 * (String(latent) === query) +
      (rank < 0 ? 0 : 20 / (1 + rank)) +
      0.5 * promotes[latent].some((number) => same(index.pieces[number])) +
      (texts[latent] ?? []).filter((text) => phrase.test(text)).length
    );
  });
  return all.filter((latent) => scores[latent]).sort((a, b) => scores[b] - scores[a]);
}

async function startBrowser() {
  const index = await unpack("index");
  const keys = {
    best: () => 0,
    frequent: (latent) => -index.counts[latent],
    rare: (latent) => index.counts[latent] || Number.MAX_VALUE,
    strong: (latent) => -index.maximum[latent],
    varied: (latent) => -index.variety[latent],
  };
  const [list, search, order] = ["list", "search", "order"].map(byId);
  let listed = [];
  let current = null;

  function markCurrent() {
    for (const link of list.children) link.ariaCurrent = link.hash === `#${current}`;
  }
  function showMore() {
    const next = listed.slice(list.children.length, list.children.length + PAGE);
    const frequency = (i) => (index.counts[i] ? percent(index.counts[i] / index.tokens) : "dead");
    list.append(...next.map((latent) => row(index, latent, frequency(latent))));
    markCurrent();
  }
  async function refresh() {
    const query = search.value;
    byId("found").textContent = "Searching…";
    const found = await matches(index, query.trim().toLowerCase());
    if (query !== search.value) return;
    const key = keys[order.value];
    listed = found.sort((a, b) => key(a) - key(b));
    byId("found").textContent = `${listed.length.toLocaleString("en")} found`;
    list.replaceChildren();
    list.scrollTop = 0;
    showMore();
  }
  async function route() {
    const hash = location.hash;
    const browsing = /^#(\d+|features)$/.test(hash);
    byId("overview").hidden = byId("to-features").ariaCurrent = browsing;
    byId("browser").hidden = byId("to-overview").ariaCurrent = !browsing;
    if (!browsing) return;
    const latent = hash === "#features" ? (current ?? listed[0] ?? 0) : Number(hash.slice(1));
    let content = [div("note", `There is no latent ${latent}.`)];
    if (latent < index.counts.length) {
      const pages = await unpack(Math.floor(latent / index.shard));
      content = featurePage(index, latent, pages[latent % index.shard]);
    }
    if (hash !== location.hash) return;
    current = latent;
    byId("feature").replaceChildren(...content);
    byId("feature").scrollTop = 0;
    markCurrent();
  }

  search.oninput = order.onchange = refresh;
  list.onscroll = () => {
    if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) showMore();
  };
  window.onhashchange = route;
  await refresh();
  await route();
  const misses = await unpack("misses");
  for (const box of document.querySelectorAll("[data-misses]")) {
    const found = misses[box.dataset.misses].map((one) => miss(index, one));
    box.append(...(found.length ? found : [div("note", "None.")]));
  }
}

if (byId("to-features")) startBrowser();
