// Keeps a page up to date by changing only the nodes that differ, so that what is typed, ticked, opened or scrolled
// stays as it is. What the reader is busy with is left alone, and a notice says so.
const main = document.querySelector("main");
const stale = document.getElementById("stale");
const stopped = stale.textContent;
const held = document.getElementById("held");
const SELECTED = "Not up to date where text is selected. Click elsewhere to go on.";
const SCROLLED = "There are newer lines. Scroll to the end to follow the log.";
let whyHeld = "";
let follows = true;

// What makes a node the same one in the next version of the page, wherever it has moved.
function identity(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.data;
  if (node.matches("svg, pre.log > span")) return node.outerHTML;
  if (node.matches("main > p, h2, option")) return node.textContent;
  if (node.matches("[type=checkbox], [type=radio]")) return `${node.name}=${node.value}`;
  if (node.matches("input, select, textarea")) return node.name;
  if (node.matches("tr, article")) return node.querySelector("a")?.getAttribute("href");
  if (node.matches("form")) return node.getAttribute("id") ?? node.getAttribute("action");
  if (node.matches("label")) return node.querySelector("[name]")?.name;
  if (node.matches(".table")) return node.querySelector("thead")?.textContent;
  if (node.matches("dl > div")) return node.firstElementChild.textContent;
  return node.getAttribute("aria-label");
}

// Twins are told apart by their order. Text goes with the element before it, so that no element moves for its sake.
function childrenByKey(parent) {
  const children = new Map();
  const counts = new Map();
  let elementKey = "";
  for (const node of parent.childNodes) {
    const isElement = node.nodeType === Node.ELEMENT_NODE;
    const name = `${isElement ? "" : elementKey} ${node.nodeName} ${identity(node)}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    const key = `${name} ${counts.get(name)}`;
    children.set(key, node);
    if (isElement) elementKey = key;
  }
  return children;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function isAtItsEnd(log) {
  return log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const isLog = old.matches("pre.log");
  if (isLog && (!follows || isSelected(old))) {
    whyHeld = isSelected(old) ? SELECTED : SCROLLED;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

function updateChildren(old, fresh) {
  const present = childrenByKey(old);
  const wanted = childrenByKey(fresh);
  const gone = [...present].filter(([key]) => !wanted.has(key)).map(([, node]) => node);
  const isHeld = gone.some((node) => node.textContent.trim() && isSelected(node));
  if (isHeld) whyHeld = SELECTED;
  else gone.forEach((node) => node.remove());
  let next = old.firstChild;
  for (const [key, freshNode] of wanted) {
    const node = present.get(key) ?? freshNode;
    if (node !== freshNode && node.nodeType === Node.ELEMENT_NODE) update(node, freshNode);
    if (isHeld) continue;
    if (node === next) next = next.nextSibling;
    else old.insertBefore(node, next);
  }
}

function show(page) {
  const focused = document.activeElement;
  const log = main.querySelector("pre.log");
  // This is asked first, because a warning that comes in above the log takes some of its room.
  follows = !log || isAtItsEnd(log);
  whyHeld = "";
  update(main, page.querySelector("main"));
  document.title = page.title;
  if (focused.isConnected && document.activeElement !== focused) focused.focus({ preventScroll: true });
  if (follows) openLog();
  held.textContent = whyHeld;
  held.hidden = !whyHeld;
}

function openLog() {
  const log = main.querySelector("pre.log");
  const marked = log?.querySelector(".marked");
  if (log) log.scrollTop = marked ? marked.offsetTop - log.clientHeight / 2 : log.scrollHeight;
}

async function refresh() {
  const began = performance.now();
  if (!document.hidden) {
    let trouble = "";
    try {
      const answer = await fetch(location.href, { signal: AbortSignal.timeout(60000) });
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      // An error that may pass must not take the place of a page, and of what was typed into it.
      if (answer.status >= 500) trouble = `Not up to date: ${page.querySelector(".text").textContent}`;
      else show(page);
    } catch {
      trouble = stopped;
    }
    stale.textContent = trouble;
    stale.hidden = !trouble;
  }
  // A page that is slow to make is asked for less often, but one slow answer must not stop it for minutes.
  setTimeout(refresh, Math.min(Math.max(3000, 10 * (performance.now() - began)), 20000));
}

// The links to a list's other pages and orders take the ticked runs along, as its form does.
main.addEventListener("click", ({ target }) => {
  const link = target.closest(".links a, th a");
  if (!link || link.pathname !== location.pathname || !main.querySelector("[name=run]")) return;
  const address = new URL(link.href);
  address.searchParams.delete("run");
  for (const box of main.querySelectorAll("[name=run]:checked")) address.searchParams.append("run", box.value);
  link.href = address;
});

openLog();
if (!main.hasAttribute("data-still")) setTimeout(refresh, 3000);
