/** Where Codis keeps things. */
export const ROOT = '/codis3';
export const LOCK_NAME = 'topom';

export function productPath(product: string): string {
  return `${ROOT}/${product}`;
}

export function lockPath(product: string): string {
  return `${productPath(product)}/${LOCK_NAME}`;
}

/** While a dashboard holds the product's lock, runs of this tool exclude each other with this one. */
export function journalLockPath(product: string): string {
  return `${productPath(product)}/codis-admin-lock`;
}

/** Not Codis's: see `Records`. */
export function recordsPath(product: string): string {
  return `/codis-admin/${product}`;
}

export function codis2Path(product: string): string {
  return `/zk/codis/db_${product}`;
}

/** The second is the layout of Codis 2, which a proxy uses under `jodis_compatible`. */
export function jodisDirectories(product: string): string[] {
  return [`/jodis/${product}`, `${codis2Path(product)}/proxy`];
}
