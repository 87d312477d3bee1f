package cn.lili.trigger;

/** Has the name and the signature by which the guide's filter calls the shop's executors. */
interface TimeTriggerExecutor {
    void execute(Object param);
}
