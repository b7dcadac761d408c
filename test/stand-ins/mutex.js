/** Returns a function that runs the tasks given to it one at a time, in order. */
export function mutex() {
  let last = Promise.resolve();
  return (task) => {
    const result = last.then(task);
    last = result.catch(() => {});
    return result;
  };
}
