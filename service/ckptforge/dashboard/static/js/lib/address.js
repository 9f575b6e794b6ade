// The part of the address after `#`, which names a page, its filters and its place in a long list.

export function currentAddress() {
  const [path, ...search] = location.hash.slice(1).split("?");
  return { path: path.replace(/(\/|%20)+$/, "") || "/", query: new URLSearchParams(search.join("?")) };
}

/** `changes` has a list of values for each name; an empty one removes it. */
export function changed(query, changes) {
  const result = new URLSearchParams(query);
  for (const [name, values] of Object.entries(changes)) {
    result.delete(name);
    for (const value of values) result.append(name, value);
  }
  return result;
}

/** This page with other filters, from its first rows unless `after` is among them. */
export function addressWith(changes) {
  const { path, query } = currentAddress();
  const search = String(changed(query, { after: [], ...changes }));
  return `#${path}${search && `?${search}`}`;
}

/** The address holds every page's cursor, so that the way back is known; the service needs only the last. */
export const lastCursor = (query) => query.getAll("after").slice(-1);

export const runAddress = ({ run, owner }) => `#/run?${new URLSearchParams({ run, ...(owner && { owner }) })}`;

export const batchAddress = (batch) => `#/run?${new URLSearchParams({ batch })}`;
