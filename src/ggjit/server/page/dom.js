// Makes elements. Whatever the model, the server or the user says becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

// Children that are false or empty are left out.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (label, onclick, properties) =>
  element("button", { type: "button", onclick, ...properties }, label);

export function iconButton(icon, label, onclick, properties) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `icons.svg#${icon}`);
  svg.append(use);
  return button(svg, onclick, { className: "icon", ariaLabel: label, title: label, ...properties });
}

// Gives `parent` these children, and keeps the nodes that it can, so that selection, focus and scrolling stay.
export function patch(parent, children) {
  const old = [...parent.childNodes];
  children.filter(Boolean).forEach((fresh, at) => {
    const node = old[at];
    old[at] = null;
    if (!node) {
      parent.append(fresh);
    } else if (node instanceof Text && fresh instanceof Text && fresh.data.startsWith(node.data)) {
      node.appendData(fresh.data.slice(node.length));
    } else if (node.cloneNode().isEqualNode(fresh.cloneNode())) {
      node.onclick = fresh.onclick;
      patch(node, [...fresh.childNodes]);
    } else {
      node.replaceWith(fresh);
    }
  });
  for (const node of old) node?.remove();
}

// Makes `nodes` the children of `parent`, and moves none that is in its place already.
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  nodes.forEach((node, at) => {
    if (parent.children[at] !== node) parent.insertBefore(node, parent.children[at] ?? null);
  });
}
