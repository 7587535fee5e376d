package spoutline;

import java.util.List;
import org.apache.storm.generated.GlobalStreamId;
import org.apache.storm.grouping.CustomStreamGrouping;
import org.apache.storm.task.WorkerTopologyContext;
import org.apache.storm.tuple.Fields;

/** Routes a batch to the task whose index is in its first field. The child has already applied the user's grouping. */
final class TaskIndexGrouping implements CustomStreamGrouping {
    static final Fields FIELDS = new Fields("task", "batch");
    private static final long serialVersionUID = 1;

    private transient List<List<Integer>> targetsByIndex;

    @Override
    public void prepare(WorkerTopologyContext context, GlobalStreamId stream, List<Integer> targets) {
        targetsByIndex = targets.stream().sorted().map(List::of).toList();
    }

    @Override
    public List<Integer> chooseTasks(int sender, List<Object> values) {
        return targetsByIndex.get(((Number) values.get(0)).intValue());
    }
}
