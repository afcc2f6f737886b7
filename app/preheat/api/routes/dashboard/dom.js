// Builds elements, and updates the page in place, so that a refresh disturbs nothing that the reader is using.
"use strict";

const byId = (id) => document.getElementById(id);

// Makes an element. A child that is a string becomes a text node, so nothing from the server is ever read as markup.
// A child that is null, undefined or false is left out.
function element(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svgElement(tag, attributes, ...children) {
  return fill(document.createElementNS(byId("history").namespaceURI, tag), attributes, children);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

// Makes an element show these children, changing only what differs.
function show(id, ...children) {
  patchChildren(byId(id), element("div", {}, ...children));
}

function patchChildren(current, wanted) {
  const currentChildren = [...current.childNodes];
  const wantedChildren = [...wanted.childNodes];
  for (const surplus of currentChildren.slice(wantedChildren.length)) surplus.remove();
  wantedChildren.forEach((child, index) => {
    if (index < currentChildren.length) patch(currentChildren[index], child);
    else current.append(child);
  });
}

function patch(current, wanted) {
  if (current.nodeName !== wanted.nodeName) {
    current.replaceWith(wanted);
  } else if (current.nodeType === Node.TEXT_NODE) {
    if (current.data !== wanted.data) current.data = wanted.data;
  } else {
    patchAttributes(current, wanted);
    patchChildren(current, wanted);
  }
}

function patchAttributes(current, wanted) {
  for (const name of new Set([...current.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else if (name === "style") current.style.cssText = value; // the Content Security Policy forbids the attribute
    else current.setAttribute(name, value);
  }
}

// Shows a list whose rows come, go and change places. Each row has a `data-key`, by which it is recognized.
// A row that is in use stays, even if the server no longer lists it. It is never moved, which would take its focus
// and selection: the others move around it.
function showRows(id, wantedRows) {
  const list = byId(id);
  const unwanted = new Map([...list.children].map((row) => [row.dataset.key, row]));
  const rows = wantedRows.map((wanted) => {
    const current = unwanted.get(wanted.dataset.key);
    if (!current) return wanted;
    unwanted.delete(wanted.dataset.key);
    if (current.open) patch(current.firstChild, wanted.firstChild); // what is being read under the summary holds still
    else patch(current, wanted);
    return current;
  });
  for (const row of unwanted.values()) {
    if (!isInUse(row)) row.remove();
  }

  let previous = null;
  for (const row of rows) {
    const next = previous ? previous.nextSibling : list.firstChild;
    if (row !== next && !isInUse(row)) list.insertBefore(row, next);
    const isAhead = !previous || previous.compareDocumentPosition(row) & Node.DOCUMENT_POSITION_FOLLOWING;
    if (isAhead) previous = row;
  }
}

function isInUse(row) {
  if (!row.isConnected || row.localName !== "details") return false;
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(row, true);
  return row.open || isSelected || row.contains(document.activeElement);
}

// Copies an element's text, and says whether that worked. If it did not, the text is left selected.
async function copyText(source) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    return true;
  } catch {
    // A page that comes over plain HTTP from another machine has no `navigator.clipboard`.
    getSelection().selectAllChildren(source);
    return document.execCommand("copy");
  }
}
