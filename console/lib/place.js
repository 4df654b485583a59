// The address of a page: `#/grid?table=people`. It holds names only, since browsers keep it on disk.

export function placeOf(path, params = {}) {
  const query = String(new URLSearchParams(Object.entries(params).filter(([, value]) => value)));
  return `#/${path}${query && `?${query}`}`;
}

export function currentPlace() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/);
  return { path, params: Object.fromEntries(new URLSearchParams(query)) };
}

/** Notes a choice in the address without building the page again, so that a reload or a link keeps it. */
export function remember(path, params) {
  // A slow page can get here after the user has left it.
  if (currentPlace().path === path) history.replaceState(null, "", placeOf(path, params));
}
