// Selecting a split and finding a word. All markup comes from pages.py, with the user's text already escaped.

function render({ model, el }) {
  const host = el.appendChild(document.createElement("div"));
  host.setAttribute("data-lm-suppress-shortcuts", "true"); // or JupyterLab would take typed letters for commands
  const root = host.attachShadow({ mode: "open" });
  root.innerHTML = model.get("_markup");
  const [picture, panel, search, status] = [".mc-picture", ".mc-split", "input", ".mc-found"].map(name =>
    root.querySelector(name),
  );
  const tips = [...root.querySelectorAll("[data-words]")];

  // Only the picture scrolls, never the notebook around it.
  const centre = element => {
    const [box, frame] = [element.getBoundingClientRect(), picture.getBoundingClientRect()];
    picture.scrollTop += box.top + box.height / 2 - frame.top - frame.height / 2;
  };
  const buttonOf = number => picture.querySelector(`button[data-split="${number}"]`);

  const show = () => {
    const selected = model.get("selected");
    panel.innerHTML = model.get("_panels")[selected] ?? "<p>Click a split's number to see it up close.</p>";
    panel.scrollTop = 0;
    for (const element of picture.querySelectorAll(".mc-selected")) element.classList.remove("mc-selected");
    for (const element of picture.querySelectorAll(`[data-split="${selected}"]`)) element.classList.add("mc-selected");
  };

  root.addEventListener("click", event => {
    const target = event.target.closest("[data-split]");
    if (!target) return;
    const fromPanel = panel.contains(target);
    model.set("selected", Number(target.dataset.split));
    model.save_changes();
    if (fromPanel) {
      centre(buttonOf(target.dataset.split));
      buttonOf(target.dataset.split).focus({ preventScroll: true });
    }
    panel.querySelector("h4").scrollIntoView({ block: "nearest" });
  });

  let matches = [];
  let current = 0;
  const visit = () => {
    for (const tip of tips) tip.classList.toggle("mc-current", tip === matches[current]);
    if (matches.length) centre(matches[current]);
    const several = matches.length > 1 ? `${current + 1} of ${matches.length}; Enter goes to the next` : "1 match";
    status.textContent = !search.value.trim() ? "" : matches.length ? several : "No such word";
  };
  search.addEventListener("input", () => {
    const wanted = search.value.trim().toLowerCase();
    const wordsOf = tip => tip.dataset.words.toLowerCase().split("\n");
    const partial = wanted ? tips.filter(tip => wordsOf(tip).some(word => word.includes(wanted))) : [];
    matches = [...new Set([...partial.filter(tip => wordsOf(tip).includes(wanted)), ...partial])]; // whole words first
    current = 0;
    for (const tip of tips) tip.classList.remove("mc-match");
    for (const tip of matches) tip.classList.add("mc-match");
    visit();
  });
  search.addEventListener("keydown", event => {
    if (event.key !== "Enter" || !matches.length) return;
    current = (current + 1) % matches.length;
    visit();
  });
  root.addEventListener("keydown", event => event.stopPropagation());

  // The browser has one history for the whole page. Once the box has nothing to undo, it would go on to a cell.
  const guardHistory = event => {
    if (document.activeElement !== host || event.target === host || !event.inputType.startsWith("history")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  window.addEventListener("beforeinput", guardHistory, true);

  // The root is far down a long list, so the picture starts there once it has a size.
  const sized = new ResizeObserver(() => {
    if (!picture.clientHeight) return;
    sized.disconnect();
    const top = buttonOf(Math.min(...Object.keys(model.get("_panels"))));
    if (top) centre(top);
  });
  sized.observe(picture);
  model.on("change:selected", show);
  show();
  return () => {
    sized.disconnect();
    window.removeEventListener("beforeinput", guardHistory, true);
    model.off("change:selected", show);
  };
}

export default { render };
