-- For pgbench: the least that changing a row exactly once can cost. Each client takes its own rows, in turn.
\set order :turn * :clients + :client_id
\set turn :turn + 1
\startpipeline
BEGIN;
UPDATE orders SET changes = changes + 1 WHERE id = :order;
\endpipeline
\startpipeline
INSERT INTO floor_receipts VALUES (gen_random_uuid());
COMMIT;
\endpipeline
