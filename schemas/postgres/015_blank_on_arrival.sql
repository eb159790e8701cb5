-- The ledger writer stores an erased key's deltas blank, as when it refills a restored ledger, so it
-- may chain the erasure that covers them. It still cannot blank a stored entry, or let a key in.
CREATE OR REPLACE FUNCTION check_decision() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- The tables' owner may also bring in an embedded ledger's decisions, which name no role.
    IF NEW.role <> session_user AND NOT (
        NEW.role = '' AND pg_has_role((SELECT relowner FROM pg_class WHERE oid = TG_RELID), 'USAGE')
    ) THEN
        RAISE insufficient_privilege USING MESSAGE = 'a decision must name its own role';
    END IF;
    IF NEW.kind LIKE 'hold.%' AND NOT has_table_privilege('streams.holds', 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = 'this role may not decide on holds';
    END IF;
    IF NEW.kind LIKE 'erasure.%' THEN
        IF NOT has_column_privilege('streams.stored_entries', 'after', 'UPDATE') AND NOT (
            NEW.kind = 'erasure.made' AND has_table_privilege('streams.stored_entries', 'INSERT')
        ) THEN
            RAISE insufficient_privilege USING MESSAGE = 'erasing needs the role streams_eraser';
        END IF;
    END IF;
    RETURN NEW;
END $$;
