import { refused } from '../../model/errors.js';
import { requireGroup } from '../../model/topology.js';
import type { Checks } from './context.js';
import { refuseGroupInUse } from './group.js';

export const serverChecks: Checks<'add-server' | 'remove-server'> = {
  async 'add-server'({ cluster, topology }, { group, server }) {
    const { servers } = requireGroup(topology, group);
    const info = await cluster.remotes.inspect(server);
    if (servers.length === 0 && !info.isMaster) {
      throw refused(
        'not-a-master',
        `${server} is a replica of ${info.masterAddress}, so it cannot be a group's master`,
      );
    }
  },

  async 'remove-server'(context, { group, server, force }) {
    if (requireGroup(context.topology, group).servers[0]?.server === server)
      await refuseGroupInUse(context, group, force);
  },
};
