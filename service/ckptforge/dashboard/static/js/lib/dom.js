// Making and updating elements. A string only ever becomes text, so no name from a checkpoint can become markup.

const SVG_TAGS = new Set(["svg", "rect", "line", "circle", "text", "title"]);
const USERS_OWN = new Set(["open", "aria-busy"]); // what the user has unfolded or pressed stays so

export const PLAIN_INPUT = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

/** h("a.button", {href}, "Open"). The attributes are optional; null and false are left out everywhere. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isShown));
  return element;
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

/** Give `parent` these children while touching as little as possible, which keeps scroll, focus and selection. */
export function update(parent, ...children) {
  patchChildren(parent, h("div", children));
}

function patchChildren(parent, model) {
  const [present, wanted] = [byIdentity(parent), byIdentity(model)];
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, fresh] of wanted) {
    const node = present.get(identity) ?? fresh;
    if (node !== fresh) patch(node, fresh);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** A child is known by its tag, class and `data-key`, then by its place among its likes. */
function byIdentity(parent) {
  const [nodes, counts] = [new Map(), new Map()];
  for (const node of parent.childNodes) {
    const kind = [node.nodeName, node.classList, node.dataset?.key].join("|");
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    nodes.set(`${kind}|${counts.get(kind)}`, node);
  }
  return nodes;
}

function patch(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (USERS_OWN.has(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  node.onclick = fresh.onclick;
  patchChildren(node, fresh);
}

/** The second half of a double click must not press whatever the first has brought under the pointer. */
export function ignoreStrayClicks() {
  let pressed;
  function check(event) {
    const control = event.target.closest("a, button");
    if (event.detail < 2) pressed = { control, label: control?.textContent };
    else if (control && (control !== pressed?.control || control.textContent !== pressed.label)) {
      event.preventDefault();
      event.stopPropagation();
    }
  }
  addEventListener("click", check, { capture: true });
}
