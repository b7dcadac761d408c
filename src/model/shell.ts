/** Makes outside text one word of a suggested command. */
export function shellWord(text: string): string {
  return /^[\w.:,/@=+-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}
