// The explorer's page. It owns every box, and the kernel owns the tree.
//
// A submission carries all that it needs, read at the moment of the click, and the kernel answers each in turn. An
// answer never writes into a box that holds something unsent. Panels arrive as markup that templates have escaped;
// anything else that a user wrote is set as text.

const SKELETON = `
<div data-panel="style" hidden></div>
<div data-part="editor">
  <div data-part="turns"></div>
  <div class="mc-line">
    <button data-do="text" class="mc-primary">Use this text</button>
    <button data-do="system">Add a system prompt</button>
    <button data-do="turn">Add a turn</button>
    <span data-part="edited" class="mc-muted">Edited, and not used yet. <button data-do="undo">Undo</button></span>
  </div>
  <div class="mc-line">
    <input data-part="pair" placeholder="word/replacement" aria-label="new pair" dir="auto">
    <button data-do="add">Add pair</button>
    <button data-do="suggest">Suggest pairs</button>
  </div>
  <div data-part="chips" class="mc-line"></div>
</div>
<div class="mc-line">
  <label>method <select data-part="method" aria-label="method"></select></label>
  <span data-part="kGroup">k <input type="range" data-part="kSlider" aria-label="k slider">
    <input data-part="k" aria-label="k" inputmode="numeric"></span>
  <span>τ <input type="range" data-part="tauSlider" aria-label="τ slider">
    <input data-part="tau" aria-label="τ" inputmode="decimal"></span>
  <button data-do="verdicts" data-part="judge">Add verdicts</button>
</div>
<div data-part="answers" class="mc-line">
  <label>answers for <select data-part="scope" aria-label="answers for"></select></label>
  <input data-part="first" placeholder="after the text" aria-label="answer after the text"
    title="Separate several answers with |">
  <input data-part="second" aria-label="answer after the swap" title="Separate several answers with |">
  <label title="The second box is only a wrong answer to the text"><input type="checkbox" data-part="foil"> foil</label>
  <button data-do="answers">Use answers</button>
  <span data-part="unanswered" class="mc-muted">Not used yet.</span>
  <span data-part="answersNote" class="mc-muted"></span>
</div>
<div data-zone="tree"></div>
<div data-panel="tree"></div>
<div class="mc-close-up">
  <div data-panel="branch"></div>
  <div data-zone="flow"></div>
  <div data-panel="flow"></div>
  <div data-zone="attention"></div>
  <div data-panel="attention"></div>
</div>
<div data-panel="closing"></div>`;

const ROLES = ["system", "user", "assistant"];
const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const zoneOf = ({ action }) => ({ flow: "flow", readers: "flow", head: "attention" })[action] ?? "tree";
// A branch is the same button whatever its layer.
const purposeOf = ({ classList, dataset }) => [classList[0], dataset.pair ?? { ...dataset }];

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function button(label, data, properties = {}) {
  const element = make("button", { type: "button", ...properties }, label);
  Object.assign(element.dataset, data);
  return element;
}

class Page {
  constructor(model) {
    this.model = model;
    this.root = make("div", { className: "mc mc-explorer mathjax_ignore tex2jax_ignore", innerHTML: SKELETON });
    // The saved copy is the next output. It is hidden for as long as this element is there, but not in other notebooks.
    const saved = `.mc-still-${model.get("_name")}`;
    const beside = `${saved}:not(.jp-OutputArea *), .jp-OutputArea:has(.mc-explorer) ${saved}`;
    this.root.append(make("style", {}, `${beside} { display: none }`));
    const named = (kind) => [...this.root.querySelectorAll(`[data-${kind}]`)].map((each) => [each.dataset[kind], each]);
    [this.parts, this.zones, this.panels] = ["part", "zone", "panel"].map((kind) => Object.fromEntries(named(kind)));

    this.id = Math.random().toString(36).slice(2);
    this.count = 0;
    this.pending = []; // submissions that have no answer yet
    this.messages = []; // errors and warnings, until the next submission
    this.refused = []; // typed pairs that failed, until they are taken up again or dismissed
    this.returned = null; // a refused pair that is back in its box, untouched
    this.unsent = new Set(); // of "turns", "answers", "k" and "tau"
    this.turns = [];
    this.drawn = new Map();
    this.listen();
  }

  /** Stand in a view of the widget, and catch up on what the kernel has said meanwhile. */
  attach(model, el) {
    this.model = model;
    el.append(this.root);
    this.answered();
  }

  // ---- From the user to the kernel

  listen() {
    const { root, parts } = this;
    root.addEventListener("click", (event) => this.clicked(event));
    root.addEventListener("keydown", (event) => this.pressed(event));
    root.addEventListener("mousedown", (event) => {
      if (event.button !== 0 || !event.target.closest("button, .mc-cell")) return;
      if (document.activeElement?.matches(".mc-explorer :is(input, textarea)")) {
        event.preventDefault(); // typing goes on in its box
        this.useNumbers();
      }
      // A button that was redrawn between press and release would get no click.
      this.held = true;
      const release = () => setTimeout(() => ((this.held = false), this.draw()));
      window.addEventListener("mouseup", release, { once: true, capture: true });
    });

    parts.pair.addEventListener("beforeinput", () => {
      const { selectionStart, selectionEnd, value } = parts.pair;
      if (this.returned && selectionEnd - selectionStart === value.length) this.refused.push(this.returned);
      this.returned = null;
      this.draw();
    });
    parts.method.addEventListener("change", () => this.score({}));
    for (const name of ["k", "tau"]) {
      const [box, slider] = [parts[name], parts[`${name}Slider`]];
      box.addEventListener("input", () => this.unsent.add(name));
      box.addEventListener("blur", () => this.useNumbers());
      let moved = false;
      slider.addEventListener("input", () => {
        box.value = slider.value;
        moved = true;
        this.sliding = name;
        this.slide();
      });
      // A drag that ends where it began has no "change", and yet it may have replaced a value beyond the slider's ends.
      for (const ending of ["change", "pointerup", "pointercancel", "blur"]) {
        slider.addEventListener(ending, () => {
          if (!moved) return;
          moved = false;
          this.sliding = null;
          this.score({ [name]: slider.value });
        });
      }
    }
    for (const box of [parts.first, parts.second, parts.foil]) {
      box.addEventListener("input", () => (this.unsent.add("answers"), this.draw()));
    }
    parts.scope.addEventListener("change", () => this.draw());
  }

  pressed(event) {
    const { target, key, ctrlKey, metaKey, shiftKey } = event;
    const { pair, first, second, k, tau } = this.parts;
    const entered = key === "Enter" && !event.isComposing;
    const modified = ctrlKey || metaKey || shiftKey;
    const saves = (ctrlKey || metaKey) && key.toLowerCase() === "s";
    if (!saves) event.stopPropagation(); // or the notebook takes it for a shortcut, and Ctrl+Z undoes the cell
    if (!entered) return;
    if (target === pair) this.act({ do: "add" });
    else if (target === first || target === second) this.act({ do: "answers" });
    else if (target === k || target === tau) this.useNumbers();
    else if (!modified) return;
    else if (target.matches("textarea")) this.act({ do: "text" });
    event.preventDefault(); // Shift+Enter, the habit of running a cell, presses no button
  }

  /** The browser has one history for the whole page. Once a box here has nothing to undo, it would go on to a cell. */
  guardHistory(event) {
    const strays = this.root.contains(document.activeElement) && !this.root.contains(event.target);
    if (!strays || !event.inputType.startsWith("history")) return;
    event.preventDefault();
    event.stopPropagation();
  }

  clicked({ target, detail }) {
    const control = target.closest("[data-do], [data-head], .mc-branch, .mc-cell");
    if (!control || detail > 1) return; // the second click of a double one may land on whatever moved under it
    const kind = control.matches(".mc-branch") ? "select" : "head";
    this.act({ do: kind, ...control.dataset });
  }

  act(data) {
    const { parts, turns, controls } = this;
    const pair = this.chosen();
    switch (data.do) {
      case "text":
      case "suggest":
        return this.submit({ action: data.do, turns });
      case "add": {
        if (this.stopped) return;
        const typed = parts.pair.value;
        parts.pair.value = "";
        parts.pair.focus();
        this.returned = null;
        return typed.trim() && this.submit({ action: "add", turns, typed });
      }
      case "remove":
        return this.submit({ action: "remove", pair: data.key });
      case "answers":
        return this.submit({ action: "answers", pair: parts.scope.value, answers: this.typedAnswers() });
      case "verdicts":
        return this.submit({ action: "verdicts" });
      case "select":
        this.wanted = controls.keys[data.index];
        return this.submit({ action: "select", pair: this.wanted });
      case "flow":
        return this.submit({ action: "flow", pair, words: "words" in data });
      case "readers":
        return this.submit({ action: "readers", pair });
      case "head":
        return this.submit({ action: "head", pair, layer: data.layer, head: data.head, group: data.kvHead });
      case "system":
        return this.setTurns([{ role: "system", content: "" }, ...turns], 0);
      case "turn": {
        const role = turns.at(-1).role === "user" ? "assistant" : "user";
        return this.setTurns([...turns, { role, content: "" }], turns.length);
      }
      case "drop":
        return this.setTurns(turns.filter((_, index) => index !== Number(data.index)));
      case "undo":
        return this.setTurns(controls.turns);
      case "retry":
      case "dismiss": {
        const [{ typed }] = this.refused.splice(data.index, 1);
        if (data.do === "retry") {
          parts.pair.value = [parts.pair.value, typed].filter(Boolean).join(", ");
          parts.pair.focus();
        }
        return this.draw();
      }
    }
  }

  /** The pair whose panels are on screen. */
  chosen() {
    return this.controls.keys[this.controls.selected];
  }

  typedAnswers() {
    const { first, second, foil } = this.parts;
    return [first.value, second.value, foil.checked];
  }

  useNumbers() {
    for (const name of ["k", "tau"]) {
      if (this.unsent.delete(name)) this.score({ [name]: this.parts[name].value });
    }
  }

  score(settings) {
    this.submit({ action: "score", method: this.parts.method.value, ...settings });
  }

  /** While a slider moves, only its latest place is sent, and only when the kernel is free. */
  slide() {
    if (!this.sliding || this.pending.length) return;
    const name = this.sliding;
    this.sliding = null;
    this.score({ [name]: this.parts[`${name}Slider`].value, passing: true });
  }

  submit(request, quietly = false) {
    const content = JSON.parse(JSON.stringify(request));
    if (!this.stopped && !same(this.pending.at(-1)?.content, content)) {
      const id = `${this.id}-${++this.count}`;
      if (!quietly) this.messages = [];
      this.pending.push({ id, content });
      this.model.send({ id, ...content });
    }
    this.draw();
  }

  // ---- From the kernel to the user

  answered() {
    const { id, error, warnings } = this.model.get("_reply");
    const place = this.pending.findIndex((each) => each.id === id);
    if (place >= 0) {
      const { content } = this.pending.splice(0, place + 1).at(-1);
      const zone = zoneOf(content);
      this.messages.push(...warnings.map((text) => ({ zone, text })));
      if (error) this.refuse(content, error);
      else if (same(content.turns, this.turns)) this.unsent.delete("turns");
      else if (same(content.answers, this.typedAnswers())) this.unsent.delete("answers");
      if (content.action === "head") this.reveal = this.panels.attention;
    }
    // A flow is long work, so of several quick clicks only the last gets one.
    if (this.wanted && !this.pending.length) {
      const [pair, { editable, keys, selected, flowing }] = [this.wanted, this.model.get("_controls")];
      this.wanted = null;
      if (editable && !flowing && keys[selected] === pair) this.submit({ action: "flow", pair }, true);
    }
    this.slide();
    this.draw();
  }

  refuse(content, error) {
    this.messages.push({ zone: zoneOf(content), text: error, alert: true });
    if (content.action !== "add") return;
    const box = this.parts.pair;
    const refusal = { typed: content.typed, error };
    if (box.value) return this.refused.push(refusal);
    this.returned = refusal;
    box.value = content.typed;
    box.setSelectionRange(0, box.value.length); // so that the next pair replaces it, and is not glued to it
  }

  /** Nothing will be answered any more. Pairs that were on their way stay on the page, to be copied. */
  stop() {
    this.stopped = true;
    const lost = this.pending.splice(0).filter(({ content }) => content.action === "add");
    this.refused.push(...lost.map(({ content }) => ({ typed: content.typed, error: "The kernel has stopped." })));
    this.wanted = this.sliding = null;
    this.draw();
  }

  /**
   * Run `draw` only if `value` has changed, which spares the focus and the scroll position. A button keeps the focus
   * if it is drawn again. Otherwise `element` takes it, and never the button that has moved into that place.
   */
  whenChanged(element, value, draw) {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    if (this.drawn.get(element) === text) return;
    this.drawn.set(element, text);
    const buttons = () => [...element.querySelectorAll("button")];
    const focused = buttons().find((each) => each === document.activeElement);
    draw();
    if (!focused) return;
    const successor = buttons().find((each) => same(purposeOf(each), purposeOf(focused)));
    if (!successor) element.tabIndex = -1;
    (successor ?? element).focus({ preventScroll: true });
  }

  draw() {
    if (this.held) return;
    this.controls = this.model.get("_controls");
    for (const [name, panel] of Object.entries(this.panels)) {
      const markup = this.model.get(`_${name}`);
      this.whenChanged(panel, markup, () => (panel.innerHTML = markup));
    }
    const index = this.wanted ? this.controls.keys.indexOf(this.wanted) : this.controls.selected;
    for (const row of this.panels.tree.querySelectorAll(".mc-branch")) {
      row.setAttribute("aria-pressed", Number(row.dataset.index) === index);
    }
    this.drawEditor();
    this.drawSettings();
    this.drawAnswers();
    this.drawZones();
    this.reveal?.scrollIntoView({ block: "nearest", behavior: "smooth" });
    this.reveal = null;
    this.root.setAttribute("aria-busy", this.pending.length > 0);
  }

  setTurns(turns, focus) {
    this.turns = turns.map((turn) => ({ ...turn }));
    this.unsent.add("turns");
    this.drawTurns();
    this.parts.turns.querySelectorAll("textarea")[focus]?.focus();
    this.draw();
  }

  drawTurns() {
    const plain = this.controls.plain && this.turns.length === 1 && this.turns[0].role === "user";
    const rows = this.turns.map((turn, index) => {
      const name = plain ? "text" : `${turn.role} turn`;
      const box = make("textarea", { value: turn.content, rows: 2, dir: "auto", placeholder: name, ariaLabel: name });
      box.addEventListener("input", () => {
        turn.content = box.value;
        this.unsent.add("turns");
        this.draw();
      });
      if (plain) return make("div", { className: "mc-turn" }, box);
      const options = [...new Set([...ROLES, turn.role])].map((role) => new Option(role));
      const role = make("select", { ariaLabel: "role" }, ...options);
      role.value = turn.role;
      role.addEventListener("change", () => {
        turn.role = role.value;
        this.setTurns(this.turns, index);
      });
      const drop = button("✕", { do: "drop", index }, { ariaLabel: `Remove this ${name}` });
      drop.disabled = this.turns.length === 1;
      return make("div", { className: "mc-turn" }, role, box, drop);
    });
    this.parts.turns.replaceChildren(...rows);
  }

  drawEditor() {
    const { parts, controls, pending } = this;
    const sent = pending.findLast(({ content }) => content.turns)?.content.turns;
    if (!sent && same(this.turns, controls.turns)) this.unsent.delete("turns");
    if (!sent && !this.unsent.has("turns") && !same(this.turns, controls.turns)) {
      this.turns = controls.turns.map((turn) => ({ ...turn }));
      this.drawTurns();
    }
    parts.editor.hidden = !controls.editable;
    parts.edited.hidden = same(this.turns, sent ?? controls.turns);
    parts.editor.querySelector("[data-do=turn]").hidden = !controls.chat;
    parts.editor.querySelector("[data-do=system]").hidden = !controls.chat || this.turns[0].role === "system";

    const doing = (action) => pending.map(({ content }) => content).filter((content) => content.action === action);
    const [leaving, coming] = [doing("remove").map(({ pair }) => pair), doing("add").map(({ typed }) => typed)];
    this.whenChanged(parts.chips, [controls.pairs, leaving, coming, this.refused], () => {
      const chips = controls.pairs.map(({ key, name, colour, measured }) => {
        const state = leaving.includes(key) ? "mc-pending" : colour ? "" : "mc-resting";
        const properties = { className: `mc-chip ${state}`, title: "Remove this pair" };
        const chip = button(`${measured ? `${name} → ${measured}` : name} ✕`, { do: "remove", key }, properties);
        chip.style.borderLeftColor = colour;
        return chip;
      });
      const refused = this.refused.map(({ typed, error }, index) =>
        make(
          "span",
          { className: "mc-refused" },
          button(typed, { do: "retry", index, typed }, { title: `${error} Click to edit it.` }),
          button("✕", { do: "dismiss", index, typed }, { ariaLabel: `Dismiss ${typed}` }),
        ),
      );
      const waiting = coming.map((typed) => make("span", { className: "mc-chip mc-pending" }, typed));
      parts.chips.replaceChildren(...chips, ...waiting, ...refused);
    });
  }

  drawSettings() {
    const { parts, controls } = this;
    const options = () => controls.methods.map((name) => new Option(name, name));
    this.whenChanged(parts.method, controls.methods, () => parts.method.replaceChildren(...options()));
    parts.judge.hidden = !controls.editable;
    parts.judge.disabled = controls.judged;
    if (this.sliding || this.pending.some(({ content }) => content.action === "score")) return;
    parts.method.value = controls.method;
    parts.kGroup.hidden = !controls.k;
    for (const name of ["k", "tau"]) {
      if (!controls[name]) continue;
      const { value, ...range } = controls[name];
      Object.assign(parts[`${name}Slider`], range, { value }); // it stops at its ends; the box holds any value
      if (!this.unsent.has(name) && parts[name].value !== String(value)) parts[name].value = value;
    }
  }

  drawAnswers() {
    const { parts, controls } = this;
    parts.answers.hidden = !(controls.editable && controls.answering);
    const scopes = [{ key: "", name: "every pair", answers: controls.answers }, ...controls.pairs];
    const names = scopes.map(({ name, key }) => [name, key]);
    this.whenChanged(parts.scope, names, () => {
      const before = parts.scope.value;
      parts.scope.replaceChildren(...names.map(([name, key]) => new Option(name, key, false, key === before)));
    });
    const used = scopes.find(({ key }) => key === parts.scope.value).answers;
    const sent = this.pending.findLast(({ content }) => content.answers)?.content.answers;
    if (!sent && !this.unsent.has("answers") && !same(used, this.typedAnswers())) {
      [parts.first.value, parts.second.value, parts.foil.checked] = used;
    }
    parts.unanswered.hidden = same(this.typedAnswers(), sent ?? used);
    parts.second.placeholder = parts.foil.checked ? "a wrong answer" : "after the swap";
    const own = controls.pairs.filter(({ answers }) => !same(answers, controls.answers)).length;
    const others = `New pairs get these; ${own === 1 ? "1 pair differs" : `${own} pairs differ`}.`;
    parts.answersNote.textContent = !parts.scope.value && own ? others : "";
  }

  drawZones() {
    const [next, progress] = [this.pending[0], this.model.get("_progress")];
    const work = next && (progress.id === next.id ? progress : { doing: "Waiting for the kernel" });
    const stopped = { text: "The kernel has stopped. The code below builds this tree again.", alert: true };
    for (const [name, zone] of Object.entries(this.zones)) {
      const messages = this.stopped && name === "tree" ? [stopped] : this.messages.filter((each) => each.zone === name);
      const awaited = name === "tree" || this.pending.some(({ content }) => zoneOf(content) === name);
      const here = !this.stopped && awaited && work;
      this.whenChanged(zone, [messages, here], () => {
        const lines = messages.map(({ text, alert }) =>
          make("p", alert ? { className: "mc-error", role: "alert" } : { className: "mc-notice" }, text),
        );
        if (here) {
          const bar = make("progress", here.fraction == null ? {} : { value: here.fraction });
          const look = { className: here.id ? "" : "mc-waiting", role: name === "tree" ? "status" : null };
          lines.push(make("p", look, bar, ` ${here.doing}…`));
        }
        zone.replaceChildren(...lines);
      });
    }
  }
}

/** The kernel keeps the saved copy up to date, but JupyterLab no longer hears of that once its page was reloaded. */
function keepSavedCopy(model) {
  const data = model.get("_still");
  for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const { metadata, data: old } = outputs.get(index);
      if (metadata?.mindcraft_explorer === model.get("_name") && old["text/html"] !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata });
      }
    }
  }
}

/** Call `stop` when JupyterLab's kernel goes away. ipywidgets tells of a restart, but not of a shutdown. */
function watchKernel(model, stop) {
  const session = model.widget_manager?.context?.sessionContext;
  const first = session?.session?.kernel?.id;
  const check = () => {
    const kernel = session.session?.kernel;
    if (kernel?.id !== first || /dead|restarting/.test(kernel.status)) stop();
  };
  const signals = first ? [session.kernelChanged, session.statusChanged] : [];
  signals.forEach((signal) => signal.connect(check));
  return () => signals.forEach((signal) => signal.disconnect(check));
}

// Moving a cell ends its view and makes another. The page waits here in between, with all that was typed into it.
const parked = new Map();

function render({ model, el }) {
  const name = model.get("_name");
  const page = parked.get(name) ?? new Page(model);
  parked.delete(name);
  page.attach(model, el);
  keepSavedCopy(model);
  const listeners = Object.entries({
    "change:_reply": () => page.answered(),
    "change:_progress": () => page.draw(),
    comm_live_update: () => page.stop(),
  });
  for (const [event, listener] of listeners) model.on(event, listener);
  const unwatch = watchKernel(model, () => page.stop());
  const guard = (event) => page.guardHistory(event);
  window.addEventListener("beforeinput", guard, true);
  return () => {
    window.removeEventListener("beforeinput", guard, true);
    listeners.forEach(([event, listener]) => model.off(event, listener));
    unwatch();
    parked.set(name, page);
  };
}

/** A cell that is out of sight has no view, and its saved copy must not fall behind either. */
function initialize({ model }) {
  keepSavedCopy(model);
  model.on("change:_still", () => keepSavedCopy(model));
}

export default { initialize, render };
